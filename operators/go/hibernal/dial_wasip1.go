package hibernal

import (
	"context"
	"net"
	"net/netip"
	"os"
	"syscall"
)

//go:wasmimport hibernal_v1 dial
func hostDial(address string, fd *int32) uint32

// DialContext opens a TCP connection in the operator's own network. The address is an IP literal and a port.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	fail := func(peer net.Addr, err error) (net.Conn, error) {
		return nil, &net.OpError{Op: "dial", Net: network, Addr: peer, Err: err}
	}
	if network != "tcp" && network != "tcp4" && network != "tcp6" {
		return fail(nil, net.UnknownNetworkError(network))
	}
	parsed, err := netip.ParseAddrPort(address)
	if err != nil {
		return fail(nil, &net.AddrError{Err: "not an IP literal with a port", Addr: address})
	}
	peer := net.TCPAddrFromAddrPort(parsed)
	if err := ctx.Err(); err != nil {
		return fail(peer, err)
	}
	var fd int32
	if errno := hostDial(parsed.String(), &fd); errno != 0 {
		return fail(peer, os.NewSyscallError("connect", syscall.Errno(errno)))
	}
	// The connection shares the descriptor, which stays open until both are closed.
	file := os.NewFile(uintptr(fd), address)
	defer file.Close()
	return net.FileConn(file)
}
