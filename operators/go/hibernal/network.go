package hibernal

import (
	"context"
	"net"
)

// DialContext opens a TCP connection. In Hibernal it goes where spec.network.egress allows, and a denial is
// [os.ErrPermission].
//
// Only a connection to an IP address needs it: net/http's default transport already uses it, and any dialer
// can reach a host by its name.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return dial(ctx, network, address)
}

// Listen is [net.Listen] for an address that may have the host 0.0.0.0 or [::]. In Hibernal, net.Listen
// serves a port of spec.network.listen only if the host is empty or loopback.
func Listen(network, address string) (net.Listener, error) {
	return listen(network, address)
}
