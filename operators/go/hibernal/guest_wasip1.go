package hibernal

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"runtime"
	_ "time/tzdata" // A guest has no /usr/share/zoneinfo.

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	ctrl "sigs.k8s.io/controller-runtime"
)

func init() {
	ctrl.NewManager = NewManager
	// On wasip1 no signal ever arrives, and signal.Notify waits for one by yielding in a loop.
	// The runtime would never be idle, and so never poll the network.
	ctrl.SetupSignalHandler = context.Background
	if knownRuntime(runtime.Version()) {
		showTimers()
	}
}

func loadConfig() (*rest.Config, error) {
	path := os.Getenv(clientcmd.RecommendedConfigPathEnvVar)
	if path == "" {
		return nil, errors.New("KUBECONFIG is not set; run this module as a WasmOperator")
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("reading KUBECONFIG: %w", err)
	}
	config, err := clientcmd.RESTConfigFromKubeConfig(text)
	if err != nil {
		return nil, fmt.Errorf("parsing %s: %w", path, err)
	}
	config.Dial = DialContext
	// The gateway is the next hop and is in memory: a proxy cannot reach it, and compression gains nothing.
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	config.DisableCompression = true
	config.QPS = -1
	return config, nil
}
