// Package hibernal lets an operator written with stock client-go or controller-runtime run in Hibernal.
//
// Import it, if only as _, and build with GOOS=wasip1 GOARCH=wasm. In such a build it:
//
//   - makes ctrl.GetConfig, ctrl.GetConfigOrDie and ctrl.NewManager the same as this package's;
//   - makes ctrl.SetupSignalHandler return a context that never ends;
//   - lets net and net/http look names up and connect as spec.network.egress allows, with the host's
//     certificate authorities;
//   - passes connections to the ports of spec.network.listen on to net.Listen;
//   - shows the host the runtime's timers, so that the operator sleeps through its housekeeping tickers;
//   - embeds the time zone database, and takes the local zone from TZ.
//
// An operator that calls os/signal itself must add -tags=ossignal -ldflags=-checklinkname=0.
//
// In any other build the package only forwards to controller-runtime and net.
package hibernal

import (
	"fmt"
	"os"

	"k8s.io/client-go/rest"
)

// GetConfig returns the configuration that reaches the API server: in Hibernal through the
// operator's gateway, and elsewhere as ctrl.GetConfig finds it. It has no client-side rate limit.
func GetConfig() (*rest.Config, error) {
	return loadConfig()
}

// GetConfigOrDie is [GetConfig], but prints any error and exits.
func GetConfigOrDie() *rest.Config {
	config, err := GetConfig()
	if err != nil {
		fmt.Fprintln(os.Stderr, "cannot configure the Kubernetes client:", err)
		os.Exit(1)
	}
	return config
}
