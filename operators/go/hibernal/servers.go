package hibernal

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
)

// exposure holds the ports of spec.network.listen, and whether the host speaks TLS for each.
type exposure map[int]bool

// parseExposure reads HIBERNAL_LISTEN, such as "8080,9443/tls".
func parseExposure(text string) exposure {
	ports := exposure{}
	for entry := range strings.SplitSeq(text, ",") {
		number, secured := strings.CutSuffix(entry, "/tls")
		if port, err := strconv.Atoi(number); err == nil {
			ports[port] = secured
		}
	}
	return ports
}

// reachable drops a host of 0.0.0.0 or [::]. On wasip1 nothing can connect to a listener that names one.
func reachable(address string) string {
	if parsed, err := netip.ParseAddrPort(address); err == nil && parsed.Addr().IsUnspecified() {
		return fmt.Sprint(":", parsed.Port())
	}
	return address
}

// hosted returns the options with which a manager works in Hibernal.
func hosted(options manager.Options, ports exposure) manager.Options {
	// The host runs exactly one instance, and renewing a Lease would keep that one awake.
	options.LeaderElection = false
	options.HealthProbeBindAddress = reachable(options.HealthProbeBindAddress)
	options.PprofBindAddress = reachable(options.PprofBindAddress)
	options.Metrics = hostedMetrics(options.Metrics, ports)
	if options.WebhookServer == nil {
		options.WebhookServer = webhook.NewServer(webhook.Options{})
	}
	if stock, ok := options.WebhookServer.(*webhook.DefaultServer); ok {
		options.WebhookServer = hostedWebhooks(stock, ports)
	}
	return options
}

func hostedMetrics(options metrics.Options, ports exposure) metrics.Options {
	options.BindAddress = reachable(cmp.Or(options.BindAddress, metrics.DefaultBindAddress))
	_, service, _ := net.SplitHostPort(options.BindAddress)
	if port, _ := strconv.Atoi(service); ports[port] && !checksClients(options.TLSOpts) {
		options.SecureServing = false
	}
	if files := findKeyPair("k8s-metrics-server", options.CertDir, options.CertName, options.KeyName); files.exists() {
		options.TLSOpts = append(slices.Clip(options.TLSOpts), files.supply)
	}
	return options
}

func hostedWebhooks(stock *webhook.DefaultServer, ports exposure) webhook.Server {
	options := &stock.Options
	options.Port = cmp.Or(options.Port, webhook.DefaultPort)
	if address, err := netip.ParseAddr(options.Host); err == nil && address.IsUnspecified() {
		options.Host = ""
	}
	if ports[options.Port] {
		options.WebhookMux = cmp.Or(options.WebhookMux, http.NewServeMux())
		return &plainWebhooks{DefaultServer: stock}
	}
	files := findKeyPair("k8s-webhook-server", options.CertDir, options.CertName, options.KeyName)
	if options.Port > 0 && !files.exists() && configured(options.TLSOpts).GetCertificate == nil {
		return &plainWebhooks{DefaultServer: stock, refusal: fmt.Errorf(
			"the webhook server has no certificate: add {port: %d, servicePort: 443, tls: true} to spec.network.listen, "+
				"or mount one at %s", options.Port, files.certificate)}
	}
	options.TLSOpts = append(slices.Clip(options.TLSOpts), files.supply)
	return stock
}

func configured(options []func(*tls.Config)) *tls.Config {
	config := &tls.Config{}
	for _, apply := range options {
		apply(config)
	}
	return config
}

func checksClients(options []func(*tls.Config)) bool {
	return configured(options).ClientAuth != tls.NoClientCert
}

// keyPair names the files of a certificate and its key.
type keyPair struct{ certificate, key string }

// findKeyPair applies controller-runtime's defaults.
func findKeyPair(server, folder, certificate, key string) keyPair {
	folder = cmp.Or(folder, filepath.Join(os.TempDir(), server, "serving-certs"))
	return keyPair{filepath.Join(folder, cmp.Or(certificate, "tls.crt")), filepath.Join(folder, cmp.Or(key, "tls.key"))}
}

func (p keyPair) exists() bool {
	_, err := os.Stat(p.certificate)
	return err == nil
}

// supply reads the files for each handshake. The stock servers would watch them with fsnotify, which wasip1 lacks.
func (p keyPair) supply(config *tls.Config) {
	if config.GetCertificate == nil {
		config.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
			pair, err := tls.LoadX509KeyPair(p.certificate, p.key)
			return &pair, err
		}
	}
}

// plainWebhooks serves a stock server's webhooks without TLS, because the host speaks that.
type plainWebhooks struct {
	*webhook.DefaultServer
	// refusal is why it cannot start. Only a manager that has webhooks starts it.
	refusal error
	started atomic.Bool
}

func (s *plainWebhooks) Start(ctx context.Context) error {
	if s.refusal != nil {
		return s.refusal
	}
	if s.Options.ClientCAName != "" || checksClients(s.Options.TLSOpts) {
		return errors.New("a port with tls: true cannot check client certificates; drop that, and mount a certificate")
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(s.Options.Host, strconv.Itoa(s.Options.Port)))
	if err != nil {
		return err
	}
	// The host ends idle connections. A timer for that here would wake the operator once more.
	server := &http.Server{Handler: s.Options.WebhookMux, ReadHeaderTimeout: 30 * time.Second}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	s.started.Store(true)
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (s *plainWebhooks) StartedChecker() healthz.Checker {
	return func(*http.Request) error {
		if !s.started.Load() {
			return errors.New("the webhook server has not started")
		}
		return nil
	}
}
