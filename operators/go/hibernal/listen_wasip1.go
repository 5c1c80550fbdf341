package hibernal

// On wasip1, net.Listen and net.Dial use a network that the standard library simulates inside the process.
// This file joins it to the operator's network in the host.

import (
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"
)

// A connection waits this long for the operator to begin listening.
const (
	startUp     = 10 * time.Second
	startUpPoll = 50 * time.Millisecond
)

//go:wasmimport hibernal_v1 listen
func hostListen(port uint32, fd *int32) uint32

func listen(network, address string) (net.Listener, error) {
	return net.Listen(network, reachable(address))
}

// dialOwn connects to a listener of this process.
func dialOwn(port int) (net.Conn, error) {
	conn, err := net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port})
	if err != nil {
		conn, err = net.DialTCP("tcp", nil, &net.TCPAddr{IP: net.IPv6loopback, Port: port})
	}
	return conn, err
}

// expose passes the host's connections to port on to whatever listens there in this process.
func expose(port int) error {
	var fd int32
	if errno := hostListen(uint32(port), &fd); errno != 0 {
		return os.NewSyscallError("listen", syscall.Errno(errno))
	}
	file := os.NewFile(uintptr(fd), "listener")
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return err
	}
	go forward(listener, func() (net.Conn, error) {
		for deadline := time.Now().Add(startUp); time.Now().Before(deadline); time.Sleep(startUpPoll) {
			if conn, err := dialOwn(port); err == nil {
				return conn, nil
			}
		}
		return nil, fmt.Errorf("nothing listens on \":%d\"; an address of 0.0.0.0 or [::] needs hibernal.Listen", port)
	})
	return nil
}

// forward joins each of the listener's connections to one from open, until the listener is closed.
func forward(listener net.Listener, open func() (net.Conn, error)) {
	for {
		near, err := listener.Accept()
		if temporary, ok := err.(interface{ Temporary() bool }); ok && temporary.Temporary() {
			time.Sleep(time.Second)
			continue
		} else if err != nil {
			return
		}
		go func() {
			defer near.Close()
			far, err := open()
			if err != nil {
				fmt.Fprintln(os.Stderr, "hibernal:", err)
				return
			}
			defer far.Close()
			done := make(chan struct{})
			go func() { pour(near, far); close(done) }()
			pour(far, near)
			<-done
		}()
	}
}

// pour copies one direction. Its end is passed on, and a failure ends the other direction too.
func pour(to, from net.Conn) {
	// The wrappers hide the methods that would ignore this small buffer.
	_, err := io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, 8<<10))
	if err != nil || to.(*net.TCPConn).CloseWrite() != nil {
		to.Close()
		from.Close()
	}
}
