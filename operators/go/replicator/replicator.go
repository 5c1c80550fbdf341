package main

import (
	"context"
	"errors"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/events"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// An object that is in a copy's way is not watched, so its place is tried again after this long.
const retryTaken = 10 * time.Minute

var errTaken = errors.New("the name is taken")

// replicator keeps each namespace's copies as they should be.
type replicator struct {
	client client.Client
	live   client.Reader
	events events.EventRecorder
}

// Reconcile implements reconcile.Reconciler, for a namespace. One failure does not hold back the other copies.
func (r *replicator) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var namespace corev1.Namespace
	if err := r.client.Get(ctx, request.NamespacedName, &namespace); err != nil || namespace.DeletionTimestamp != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	var result ctrl.Result
	var failures []error
	for _, list := range []client.ObjectList{&corev1.ConfigMapList{}, &corev1.SecretList{}} {
		objects, err := r.list(ctx, list)
		if err != nil {
			return ctrl.Result{}, err
		}
		wanted := sources(&namespace, objects)
		for _, object := range objects {
			if object.GetNamespace() == namespace.Name && object.GetLabels()[roleLabel] == copyRole {
				failures = append(failures, r.update(ctx, object, wanted[object.GetName()]))
				delete(wanted, object.GetName())
			}
		}
		for _, source := range wanted {
			if err := r.create(ctx, namespace.Name, source); errors.Is(err, errTaken) {
				result.RequeueAfter = retryTaken
			} else {
				failures = append(failures, err)
			}
		}
	}
	if err := errors.Join(failures...); err != nil {
		return ctrl.Result{}, err
	}
	return result, nil
}

// list gives the cache's own objects, which must not be changed.
func (r *replicator) list(ctx context.Context, list client.ObjectList) (objects []client.Object, err error) {
	if err := r.client.List(ctx, list, client.UnsafeDisableDeepCopy); err != nil {
		return nil, err
	}
	err = meta.EachListItem(list, func(item runtime.Object) error {
		objects = append(objects, item.(client.Object))
		return nil
	})
	return objects, err
}

// create makes a copy. It never replaces an object that is not one.
func (r *replicator) create(ctx context.Context, namespace string, source client.Object) error {
	copied := withContent(metav1.ObjectMeta{Namespace: namespace, Name: source.GetName()}, source.DeepCopyObject().(client.Object))
	err := r.client.Create(ctx, copied)
	if err == nil {
		ctrl.LoggerFrom(ctx).Info("copied", "source", client.ObjectKeyFromObject(source).String())
	}
	if !apierrors.IsAlreadyExists(err) {
		return err
	}
	// It may be a copy that the cache has yet to see.
	existing := emptyLike(source)
	if err := r.live.Get(ctx, client.ObjectKeyFromObject(copied), existing); err != nil {
		return err
	}
	if existing.GetLabels()[roleLabel] == copyRole {
		return nil
	}
	r.events.Eventf(existing, nil, corev1.EventTypeWarning, "NotReplicated", "Replicate",
		"this is not a copy, so %s was not copied over it", client.ObjectKeyFromObject(source))
	return errTaken
}

// update makes a copy match its source, or deletes it if it has none.
func (r *replicator) update(ctx context.Context, copied, source client.Object) error {
	if source != nil {
		base := *copied.(metav1.ObjectMetaAccessor).GetObjectMeta().(*metav1.ObjectMeta)
		wanted := withContent(base, source.DeepCopyObject().(client.Object))
		origin := wanted.GetAnnotations()[originAnnotation]
		unchanged := withContent(base, copied)
		unchanged.GetAnnotations()[originAnnotation] = copied.GetAnnotations()[originAnnotation]
		if equality.Semantic.DeepEqual(wanted, unchanged) {
			return nil
		}
		// A Secret's type cannot change, nor the data of an object that someone has made immutable. Such a copy is
		// deleted, and that brings the namespace back here.
		if err := r.client.Update(ctx, wanted); !apierrors.IsInvalid(err) {
			return err
		}
		ctrl.LoggerFrom(ctx).Info("replacing a copy", "source", origin)
	}
	version := copied.GetResourceVersion()
	return client.IgnoreNotFound(r.client.Delete(ctx, copied, client.Preconditions{ResourceVersion: &version}))
}

func emptyLike(object client.Object) client.Object {
	if _, ok := object.(*corev1.Secret); ok {
		return &corev1.Secret{}
	}
	return &corev1.ConfigMap{}
}
