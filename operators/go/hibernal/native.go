//go:build !wasip1

package hibernal

import (
	"context"
	"net"

	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
)

func loadConfig() (*rest.Config, error) {
	return ctrl.GetConfig()
}

func adapt(options ctrl.Options) ctrl.Options {
	return options
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, address)
}

func listen(network, address string) (net.Listener, error) {
	return net.Listen(network, address)
}
