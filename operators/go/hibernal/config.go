// Package hibernal lets an operator written with stock client-go or controller-runtime run in Hibernal.
//
// Call [GetConfigOrDie] in place of controller-runtime's, and build with GOOS=wasip1 GOARCH=wasm.
// In such a build, importing the package also:
//
//   - makes ctrl.SetupSignalHandler return a context that never ends;
//   - makes ctrl.NewManager the same as [NewManager];
//   - shows the host the runtime's timers, so that the operator sleeps through its housekeeping tickers;
//   - embeds the time zone database.
//
// An operator that calls os/signal itself must add -tags=ossignal -ldflags=-checklinkname=0.
//
// In any other build the package only forwards to controller-runtime.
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
