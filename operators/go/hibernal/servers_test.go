package hibernal

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"
)

func TestAHostedManagerElectsNoLeaderAndCanBeReached(t *testing.T) {
	options := hosted(manager.Options{
		LeaderElection:         true,
		HealthProbeBindAddress: "0.0.0.0:8081",
		Metrics:                metrics.Options{BindAddress: "[::]:8443", SecureServing: true},
	}, parseExposure("8081,8443/tls"))
	if options.LeaderElection || options.HealthProbeBindAddress != ":8081" ||
		options.Metrics.BindAddress != ":8443" || options.Metrics.SecureServing {
		t.Fatalf("%+v", options)
	}
	if !hostedMetrics(metrics.Options{SecureServing: true}, parseExposure("8080")).SecureServing {
		t.Fatal("nobody would speak TLS")
	}
}

// serveWebhooks starts a hosted server on loopback, and returns its address.
func serveWebhooks(t *testing.T, options webhook.Options, hostSpeaksTLS bool) string {
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	free.Close()
	options.Host, options.Port = "127.0.0.1", free.Addr().(*net.TCPAddr).Port
	server := hostedWebhooks(&webhook.DefaultServer{Options: options}, exposure{options.Port: hostSpeaksTLS})
	server.Register("/hook", http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) { io.WriteString(reply, "hooked") }))
	ended := make(chan error, 1)
	go func() { ended <- server.Start(t.Context()) }()
	for started := server.StartedChecker(); started(nil) != nil; time.Sleep(10 * time.Millisecond) {
		if len(ended) > 0 {
			t.Fatal(<-ended)
		}
	}
	return free.Addr().String()
}

func TestWebhooksAreServedPlainBehindTheHostAndWithMountedFilesOtherwise(t *testing.T) {
	folder := t.TempDir()
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	if err := errors.Join(err, os.WriteFile(filepath.Join(folder, "tls.crt"), certificate, 0o600),
		os.WriteFile(filepath.Join(folder, "tls.key"), key, 0o600)); err != nil {
		t.Fatal(err)
	}
	roots, _ := cert.NewPoolFromBytes(certificate)
	client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	for scheme, hostSpeaksTLS := range map[string]bool{"http://": true, "https://": false} {
		reply, err := client.Get(scheme + serveWebhooks(t, webhook.Options{CertDir: folder}, hostSpeaksTLS) + "/hook")
		if err != nil {
			t.Fatal(err)
		}
		if body, _ := io.ReadAll(reply.Body); string(body) != "hooked" {
			t.Errorf("%s gave %q", scheme, body)
		}
	}
}

func TestAWebhookServerThatCannotWorkSaysWhy(t *testing.T) {
	for ports, advice := range map[string]string{"": "tls: true} to spec.network.listen", "9443/tls": "client certificates"} {
		stock := &webhook.DefaultServer{Options: webhook.Options{CertDir: t.TempDir(), ClientCAName: "ca.crt"}}
		err := hostedWebhooks(stock, parseExposure(ports)).Start(t.Context())
		if err == nil || !strings.Contains(err.Error(), advice) {
			t.Errorf("with %q, Start returned %v", ports, err)
		}
	}
}

func TestTheResolverTakesTheAnswers(t *testing.T) {
	known := []netip.Addr{netip.MustParseAddr("192.0.2.7"), netip.MustParseAddr("2001:db8::7")}
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answerQuery(server, func(name string) ([]netip.Addr, error) {
			if name == "known.test." {
				return known, nil
			}
			return nil, errNoSuchName
		})
		return client, nil
	}}
	for index, family := range []string{"ip4", "ip6"} {
		found, err := resolver.LookupNetIP(t.Context(), family, "known.test.")
		if err != nil || !reflect.DeepEqual(found, known[index:index+1]) {
			t.Errorf("%s gave %v, %v", family, found, err)
		}
	}
	_, err := resolver.LookupNetIP(t.Context(), "ip4", "other.test.")
	if failure, ok := errors.AsType[*net.DNSError](err); !ok || !failure.IsNotFound {
		t.Errorf("an unknown name gave %v", err)
	}
}
