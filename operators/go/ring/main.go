// Ring copies each TestResource from one namespace to the next. Several in a row make the ring that
// Hibernal's tests and benchmarks use.
package main

import (
	"flag"
	"fmt"
	"os"

	"k8s.io/apimachinery/pkg/runtime"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"hibernal.dev/operators/go/hibernal"
)

// ringID has its digits rewritten in the built file, to make distinct modules.
const ringID = "HIBERNAL-RING-ID-0000"

func main() {
	metricsAddress := flag.String("metrics-bind-address", "127.0.0.1:0", `where metrics are served; "0" for nowhere`)
	flag.Parse()
	ctrl.SetLogger(zap.New())
	ctrl.Log.Info(ringID)

	if err := run(*metricsAddress); err != nil {
		exit(err)
	}
}

func exit(err error) {
	fmt.Fprintln(os.Stderr, "ring:", err)
	os.Exit(1)
}

func run(metricsAddress string) error {
	settings, err := readSettings(os.Getenv)
	if err != nil {
		return err
	}
	scheme := runtime.NewScheme()
	addToScheme(scheme)

	manager, err := ctrl.NewManager(hibernal.GetConfigOrDie(), ctrl.Options{
		Scheme:  scheme,
		Cache:   cache.Options{DefaultNamespaces: map[string]cache.Config{settings.inNamespace: {}}},
		Metrics: metrics.Options{BindAddress: metricsAddress},
	})
	if err != nil {
		return fmt.Errorf("creating the manager: %w", err)
	}
	copier := &copier{client: manager.GetClient(), settings: settings, ballast: newBallast(settings.heapMiB)}
	if err := ctrl.NewControllerManagedBy(manager).For(&TestResource{}).Complete(copier); err != nil {
		return fmt.Errorf("creating the controller: %w", err)
	}
	return manager.Start(ctrl.SetupSignalHandler())
}
