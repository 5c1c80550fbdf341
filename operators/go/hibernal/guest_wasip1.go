package hibernal

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"runtime"
	"time"
	_ "time/tzdata" // On wasip1, Go does not look in /usr/share/zoneinfo.

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	ctrl "sigs.k8s.io/controller-runtime"
)

// authorities is where the host shows its certificate authorities. On wasip1, Go looks nowhere by itself.
const authorities = "/etc/ssl/certs/ca-certificates.crt"

var exposed = parseExposure(os.Getenv("HIBERNAL_LISTEN"))

func init() {
	ctrl.GetConfig, ctrl.GetConfigOrDie, ctrl.NewManager = GetConfig, GetConfigOrDie, NewManager
	// On wasip1 no signal ever arrives, and signal.Notify waits for one by yielding in a loop.
	// The runtime would never be idle, and so never poll the network.
	ctrl.SetupSignalHandler = context.Background
	if knownRuntime(runtime.Version()) {
		showTimers()
	}
	joinNetwork()
	if name := os.Getenv("TZ"); name != "" {
		if zone, err := time.LoadLocation(name); err == nil {
			time.Local = zone
		} else {
			fmt.Fprintln(os.Stderr, "hibernal: TZ is ignored:", err)
		}
	}
}

func joinNetwork() {
	net.DefaultResolver.Dial = dialResolver
	if transport, ok := http.DefaultTransport.(*http.Transport); ok {
		transport.DialContext = DialContext
	}
	if os.Getenv("SSL_CERT_FILE") == "" {
		os.Setenv("SSL_CERT_FILE", authorities)
	}
	for port := range exposed {
		if err := expose(port); err != nil {
			fmt.Fprintf(os.Stderr, "hibernal: cannot expose port %d: %v\n", port, err)
		}
	}
}

func adapt(options ctrl.Options) ctrl.Options {
	return hosted(options, exposed)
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
