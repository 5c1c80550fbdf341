package hibernal

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// The host's services in every operator's network.
const (
	gatewayAddress = "127.96.0.1:80"
	dialerAddress  = "127.96.0.2:80"
)

//go:wasmimport hibernal_v1 dial
func hostDial(address string, fd *int32) uint32

func dialHost(address string) (net.Conn, error) {
	var fd int32
	if errno := hostDial(address, &fd); errno != 0 {
		return nil, os.NewSyscallError("connect", syscall.Errno(errno))
	}
	// The connection shares the descriptor, which stays open until both are closed.
	file := os.NewFile(uintptr(fd), address)
	defer file.Close()
	return net.FileConn(file)
}

// refusal is an answer of the dialer's other than "ok".
type refusal struct{ word, text string }

func (r *refusal) Error() string { return r.word + ": " + r.text }

func (r *refusal) Timeout() bool { return r.word == "timeout" }

// Unwrap gives the error number that a kernel would have given.
func (r *refusal) Unwrap() error {
	return map[string]error{"denied": syscall.EACCES, "refused": syscall.ECONNREFUSED, "timeout": syscall.ETIMEDOUT}[r.word]
}

// askDialer returns the connection, which now leads to whatever was asked for, and the text that followed "ok".
func askDialer(ctx context.Context, verb, subject string) (net.Conn, string, error) {
	if strings.Contains(subject, "\n") {
		return nil, "", &net.AddrError{Err: "invalid character", Addr: strconv.Quote(subject)}
	}
	conn, err := dialHost(dialerAddress)
	if err != nil {
		return nil, "", err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	_, err = io.WriteString(conn, verb+" "+subject+"\n")
	var line []byte
	// Byte by byte, since what follows the line is the caller's.
	for next := make([]byte, 1); err == nil; line = append(line, next[0]) {
		if _, err = io.ReadFull(conn, next); next[0] == '\n' {
			break
		}
	}
	word, text, _ := strings.Cut(string(line), " ")
	if !stop() {
		err = ctx.Err()
	} else if err == nil && word != "ok" {
		err = &refusal{word, text}
	}
	if err != nil {
		conn.Close()
		return nil, "", err
	}
	return conn, text, nil
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := route(ctx, network, address)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: namedAddress(address), Err: err}
	}
	return conn, nil
}

func route(ctx context.Context, network, address string) (net.Conn, error) {
	if network != "tcp" && network != "tcp4" && network != "tcp6" {
		return nil, net.UnknownNetworkError(network)
	}
	host, service, err := net.SplitHostPort(address)
	if err = errors.Join(err, ctx.Err()); err != nil {
		return nil, err
	}
	if address == gatewayAddress {
		return dialHost(address)
	}
	port, err := net.LookupPort(network, service)
	if err != nil {
		return nil, err
	}
	if ip, _ := netip.ParseAddr(host); ip.IsLoopback() || host == "localhost" || host == "" {
		if conn, err := dialOwn(port); err == nil {
			return conn, nil
		}
	}
	conn, _, err := askDialer(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(port)))
	return conn, err
}

// namedAddress is an address as the caller wrote it.
type namedAddress string

func (namedAddress) Network() string { return "tcp" }

func (a namedAddress) String() string { return string(a) }
