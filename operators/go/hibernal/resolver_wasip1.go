package hibernal

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
)

const maxStandIns = 256

// standIns listen, in the process's simulated network, at the outside addresses that names have led to. Through
// them a plain net.Dialer reaches whatever the operator is allowed to. The oldest is first.
var standIns struct {
	sync.Mutex
	listeners []net.Listener
}

// dialResolver stands in for a name server.
func dialResolver(ctx context.Context, _, _ string) (net.Conn, error) {
	client, server := net.Pipe()
	go func() {
		defer server.Close()
		_ = answerQuery(server, func(name string) ([]netip.Addr, error) { return lookUp(context.WithoutCancel(ctx), name) })
	}()
	return client, nil
}

// lookUp returns the addresses of name that the operator may connect to.
func lookUp(ctx context.Context, name string) ([]netip.Addr, error) {
	conn, text, err := askDialer(ctx, "lookup", name)
	if refused, ok := errors.AsType[*refusal](err); ok && (refused.word == "denied" || refused.word == "unknown") {
		return nil, errNoSuchName
	} else if err != nil {
		return nil, err
	}
	conn.Close()
	var addresses []netip.Addr
	for entry := range strings.FieldsSeq(text) {
		parts := strings.Split(entry, ",")
		address, err := netip.ParseAddr(parts[0])
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, address)
		for _, port := range parts[1:] {
			number, _ := strconv.Atoi(port)
			if _, own := exposed[number]; !own || !address.IsLoopback() {
				standIn(net.JoinHostPort(parts[0], port))
			}
		}
	}
	return addresses, nil
}

func standIn(address string) {
	listener, err := net.Listen("tcp", address)
	if err != nil {
		// There is one already.
		return
	}
	standIns.Lock()
	defer standIns.Unlock()
	if len(standIns.listeners) == maxStandIns {
		standIns.listeners[0].Close()
		standIns.listeners = slices.Delete(standIns.listeners, 0, 1)
	}
	standIns.listeners = append(standIns.listeners, listener)
	go forward(listener, func() (net.Conn, error) {
		conn, _, err := askDialer(context.Background(), "tcp", address)
		if err != nil {
			return nil, &net.OpError{Op: "dial", Net: "tcp", Addr: namedAddress(address), Err: err}
		}
		return conn, nil
	})
}
