package main

import (
	"context"
	"fmt"

	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	metav1apply "k8s.io/client-go/applyconfigurations/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const operator = "my-operator"

var ownLabels = map[string]string{"app.kubernetes.io/managed-by": operator}

type reconciler struct {
	client client.Client
}

// Reconcile implements reconcile.Reconciler.
func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var greeting Greeting
	if err := r.client.Get(ctx, request.NamespacedName, &greeting); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if err := r.client.Apply(ctx, configMap(&greeting), client.FieldOwner(operator), client.ForceOwnership); err != nil {
		return ctrl.Result{}, err
	}

	before := client.MergeFrom(greeting.DeepCopyObject().(*Greeting))
	greeting.Status = GreetingStatus{Message: message(&greeting), ObservedGeneration: greeting.Generation}
	if err := r.client.Status().Patch(ctx, &greeting, before); err != nil {
		return ctrl.Result{}, err
	}
	ctrl.LoggerFrom(ctx).Info("reconciled")
	return ctrl.Result{}, nil
}

func message(greeting *Greeting) string {
	return fmt.Sprintf("Hello, %s!", greeting.Spec.Name)
}

// configMap is the ConfigMap that should exist. Kubernetes deletes it with its owner.
func configMap(greeting *Greeting) *corev1apply.ConfigMapApplyConfiguration {
	owner := metav1apply.OwnerReference().
		WithAPIVersion(groupVersion.String()).
		WithKind("Greeting").
		WithName(greeting.Name).
		WithUID(greeting.UID).
		WithController(true)
	return corev1apply.ConfigMap("greeting-"+greeting.Name, greeting.Namespace).
		WithLabels(ownLabels).
		WithOwnerReferences(owner).
		WithData(map[string]string{"message": message(greeting)})
}
