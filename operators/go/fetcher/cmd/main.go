// The fetcher downloads URLs on a schedule. It is laid out as kubebuilder lays out a project, and uses what such
// projects use: webhooks, a finalizer, status, events, owner references, probes and metrics.
//
// The blank import is all that it does for Hibernal.
package main

import (
	"errors"
	"flag"
	"os"

	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	fetcherv1 "hibernal.dev/operators/go/fetcher/api/v1"
	"hibernal.dev/operators/go/fetcher/internal/controller"
	webhookv1 "hibernal.dev/operators/go/fetcher/internal/webhook/v1"
	_ "hibernal.dev/operators/go/hibernal"
)

func main() {
	options := ctrl.Options{
		Scheme:           runtime.NewScheme(),
		WebhookServer:    webhook.NewServer(webhook.Options{}),
		LeaderElectionID: "fetcher.hibernal.dev",
	}
	flag.StringVar(&options.Metrics.BindAddress, "metrics-bind-address", metrics.DefaultBindAddress, "where metrics are served")
	flag.StringVar(&options.HealthProbeBindAddress, "health-probe-bind-address", ":8081", "where probes are served")
	flag.BoolVar(&options.LeaderElection, "leader-elect", false, "run only while holding a Lease")
	flag.Parse()
	ctrl.SetLogger(zap.New())

	if err := run(options); err != nil {
		ctrl.Log.Error(err, "the fetcher has failed")
		os.Exit(1)
	}
}

func run(options ctrl.Options) error {
	if err := errors.Join(clientgoscheme.AddToScheme(options.Scheme), fetcherv1.AddToScheme(options.Scheme)); err != nil {
		return err
	}
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), options)
	if err != nil {
		return err
	}
	reconciler := &controller.FetchReconciler{
		Client:   manager.GetClient(),
		Reader:   manager.GetAPIReader(),
		Recorder: manager.GetEventRecorder("fetcher"),
	}
	if err := errors.Join(
		reconciler.SetupWithManager(manager),
		webhookv1.SetupFetchWebhookWithManager(manager),
		manager.AddHealthzCheck("ping", healthz.Ping),
		manager.AddReadyzCheck("webhooks", manager.GetWebhookServer().StartedChecker()),
	); err != nil {
		return err
	}
	return manager.Start(ctrl.SetupSignalHandler())
}
