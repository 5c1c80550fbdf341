package main

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const fieldOwner = client.FieldOwner("ring")

// copier applies each object's name and spec into the next namespace.
type copier struct {
	client   client.Client
	settings settings
	ballast  ballast
}

// Reconcile implements reconcile.Reconciler.
func (c *copier) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	if !c.ballast.intact() {
		exit(errors.New("the ballast is damaged"))
	}
	var source TestResource
	if err := c.client.Get(ctx, request.NamespacedName, &source); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	copied := client.ApplyConfigurationFromUnstructured(&unstructured.Unstructured{Object: map[string]any{
		"apiVersion": groupVersion.String(),
		"kind":       "TestResource",
		"metadata":   map[string]any{"name": source.Name, "namespace": c.settings.outNamespace},
		"spec":       map[string]any{"nonce": source.Spec.Nonce},
	}})
	if err := c.client.Apply(ctx, copied, fieldOwner, client.ForceOwnership); err != nil {
		return ctrl.Result{}, err
	}
	return ctrl.Result{RequeueAfter: c.settings.requeue}, nil
}
