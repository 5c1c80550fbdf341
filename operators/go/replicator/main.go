// Replicator copies Secrets and ConfigMaps into namespaces that ask for them.
//
// Both sides must agree: the source by a label, and the namespace by an annotation. See rules.go.
package main

import (
	"context"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"hibernal.dev/operators/go/hibernal"
)

func main() {
	ctrl.SetLogger(zap.New())
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "replicator:", err)
		os.Exit(1)
	}
}

func run() error {
	// Only sources and copies are ever in memory.
	marked, err := labels.Parse(fmt.Sprintf("%s in (%s,%s)", roleLabel, sourceRole, copyRole))
	if err != nil {
		return err
	}
	manager, err := ctrl.NewManager(hibernal.GetConfigOrDie(), ctrl.Options{
		Metrics: metrics.Options{BindAddress: "0"},
		Cache: cache.Options{
			DefaultTransform: cache.TransformStripManagedFields(),
			ByObject: map[client.Object]cache.ByObject{
				&corev1.ConfigMap{}: {Label: marked},
				&corev1.Secret{}:    {Label: marked},
			},
		},
	})
	if err != nil {
		return fmt.Errorf("creating the manager: %w", err)
	}
	r := &replicator{client: manager.GetClient(), live: manager.GetAPIReader(), events: manager.GetEventRecorder("replicator")}
	concerned := handler.EnqueueRequestsFromMapFunc(r.concerned)
	err = ctrl.NewControllerManagedBy(manager).
		For(&corev1.Namespace{}).
		Watches(&corev1.ConfigMap{}, concerned).
		Watches(&corev1.Secret{}, concerned).
		Complete(r)
	if err != nil {
		return fmt.Errorf("creating the controller: %w", err)
	}
	return manager.Start(ctrl.SetupSignalHandler())
}

// concerned gives the namespaces that a change to a source or a copy can matter to.
func (r *replicator) concerned(ctx context.Context, object client.Object) []ctrl.Request {
	requests := []ctrl.Request{{NamespacedName: client.ObjectKey{Name: object.GetNamespace()}}}
	var namespaces corev1.NamespaceList
	if err := r.client.List(ctx, &namespaces); err != nil {
		ctrl.LoggerFrom(ctx).Error(err, "cannot list namespaces")
	}
	for _, namespace := range namespaces.Items {
		if _, asks := rank(&namespace, object); asks {
			requests = append(requests, ctrl.Request{NamespacedName: client.ObjectKey{Name: namespace.Name}})
		}
	}
	return requests
}
