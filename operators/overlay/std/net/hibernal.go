// This file puts TCP and name lookups into the operator's network in the host. Go's own network on WASI reaches only
// the program itself.

package net

import (
	"context"
	"errors"
	"internal/stringslite"
	"io"
	"os"
	"syscall"
)

const hibernalFirstEphemeralPort = 32768

var (
	hibernalLoopback = IPv4(127, 0, 0, 1)
	// hibernalDialer is the host's service that looks names up.
	hibernalDialer = &TCPAddr{IP: IPv4(127, 96, 0, 2), Port: 80}
	// hibernalPorts counts the ephemeral ports that have been given out.
	hibernalPorts int

	errHibernalUDP = errors.New("an operator in Hibernal has TCP only")
)

//go:wasmimport hibernal_v1 dial
func hibernalDial(address string, fd *int32) syscall.Errno

//go:wasmimport hibernal_v1 listen
func hibernalListen(port uint32, fd *int32) syscall.Errno

type hibernalControl = func(context.Context, string, string, syscall.RawConn) error

func socket(
	ctx context.Context, net string, family, sotype, proto int, ipv6only bool, laddr, raddr sockaddr, control hibernalControl,
) (*netFD, error) {
	if to, ok := raddr.(*UDPAddr); ok && to != nil && !to.IP.IsLoopback() {
		return nil, errHibernalUDP
	}
	if !stringslite.HasPrefix(net, "tcp") {
		return simulatedSocket(ctx, net, family, sotype, proto, ipv6only, laddr, raddr, control)
	}
	address, open := laddr, hibernalOpen
	if raddr != nil {
		address, open = raddr, hibernalConnect
	}
	tcp := TCPAddr{}
	if given, _ := address.(*TCPAddr); given != nil {
		tcp = *given
	}
	// It may refuse the address, so it must be asked.
	if control != nil {
		version := "tcp4"
		if family == syscall.AF_INET6 {
			version = "tcp6"
		}
		if err := control(ctx, version, tcp.String(), hibernalNoSocket{}); err != nil {
			return nil, err
		}
	}
	return open(ctx, &tcp)
}

// hibernalNoSocket is what a Control function is given. The socket and its options are the host's.
type hibernalNoSocket struct{}

func (hibernalNoSocket) Control(func(uintptr)) error    { return nil }
func (hibernalNoSocket) Read(func(uintptr) bool) error  { return syscall.ENOTCONN }
func (hibernalNoSocket) Write(func(uintptr) bool) error { return syscall.ENOTCONN }

// hibernalOption is the outcome of setting a socket's option, which the host has already chosen well.
func hibernalOption(syscall.Errno) error { return nil }

func hibernalEphemeral() *TCPAddr {
	hibernalPorts++
	return &TCPAddr{IP: hibernalLoopback, Port: hibernalFirstEphemeralPort + hibernalPorts%hibernalFirstEphemeralPort}
}

func hibernalFD(sysfd int32, laddr, raddr Addr) (*netFD, error) {
	fd := newFD("tcp", int(sysfd))
	if err := fd.init(); err != nil {
		fd.Close()
		return nil, err
	}
	fd.setAddr(laddr, raddr)
	return fd, nil
}

// hibernalOpen listens. An operator has one address, so only the port counts.
func hibernalOpen(_ context.Context, at *TCPAddr) (*netFD, error) {
	if at.IP == nil {
		at.IP = IPv6unspecified
	}
	for anyPort := at.Port == 0; ; {
		if anyPort {
			at.Port = hibernalEphemeral().Port
		}
		var sysfd int32
		switch errno := hibernalListen(uint32(at.Port), &sysfd); {
		case errno == 0:
			return hibernalFD(sysfd, at, nil)
		case errno != syscall.EADDRINUSE || !anyPort:
			return nil, os.NewSyscallError("bind", errno)
		}
	}
}

func hibernalConnect(ctx context.Context, to *TCPAddr) (*netFD, error) {
	if to.isWildcard() {
		to.IP = hibernalLoopback
	}
	var sysfd int32
	if errno := hibernalDial((&TCPAddr{IP: to.IP, Port: to.Port}).String(), &sysfd); errno != 0 {
		return nil, os.NewSyscallError("connect", errno)
	}
	fd, err := hibernalFD(sysfd, hibernalEphemeral(), to)
	if err != nil {
		return nil, err
	}
	// Writing nothing succeeds once the connection is made.
	err = hibernalUntilDone(ctx, fd, func() (failure error) {
		err := fd.pfd.RawWrite(func(sysfd uintptr) bool {
			_, failure = syscall.Write(int(sysfd), nil)
			return failure != syscall.EAGAIN
		})
		if err != nil {
			return err
		}
		return os.NewSyscallError("connect", failure)
	})
	if err != nil {
		fd.Close()
		return nil, err
	}
	return fd, nil
}

// hibernalUntilDone runs use, and ends its I/O on fd if ctx ends first.
func hibernalUntilDone(ctx context.Context, fd *netFD, use func() error) error {
	stop := context.AfterFunc(ctx, func() { fd.SetDeadline(aLongTimeAgo) })
	err := use()
	if !stop() {
		return mapErr(ctx.Err())
	}
	return err
}

// hibernalAsksHost is false for a resolver that has a way of its own to a name server.
func (r *Resolver) hibernalAsksHost() bool { return r == nil || r.Dial == nil }

// hibernalLookupIP gives the addresses of name that the operator may connect to.
func hibernalLookupIP(ctx context.Context, network, name string) ([]IPAddr, error) {
	if !isDomainName(name) {
		return nil, newDNSError(errNoSuchHost, name, "")
	}
	fd, err := hibernalConnect(ctx, hibernalDialer)
	if err != nil {
		return nil, newDNSError(err, name, "")
	}
	defer fd.Close()
	var answer []byte
	err = hibernalUntilDone(ctx, fd, func() (err error) {
		if _, err = fd.Write([]byte("lookup " + name + "\n")); err == nil {
			answer, err = io.ReadAll(fd)
		}
		return err
	})
	if err != nil {
		return nil, newDNSError(err, name, "")
	}

	word, text, _ := stringslite.Cut(stringslite.TrimSuffix(string(answer), "\n"), " ")
	if word != "ok" && word != "unknown" {
		return nil, &DNSError{Err: word + ": " + text, Name: name, IsNotFound: word == "denied", IsTimeout: word == "timeout"}
	}
	var found []IPAddr
	for _, entry := range getFields(text) {
		address, _, _ := stringslite.Cut(entry, ",")
		ip, version := ParseIP(address), ipVersion(network)
		if word == "ok" && ip != nil && (version == 0 || (version == '4') == (ip.To4() != nil)) {
			found = append(found, IPAddr{IP: ip})
		}
	}
	if found == nil {
		return nil, newDNSError(errNoSuchHost, name, "")
	}
	return found, nil
}

func hibernalLookupHost(ctx context.Context, name string) (addresses []string, err error) {
	found, err := hibernalLookupIP(ctx, "ip", name)
	for _, address := range found {
		addresses = append(addresses, address.String())
	}
	return addresses, err
}
