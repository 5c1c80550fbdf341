// Package controller runs Fetches on their schedules.
package controller

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	fetcherv1 "hibernal.dev/operators/go/fetcher/api/v1"
)

const (
	finalizer = "fetcher.hibernal.dev/results"
	// fetchLabel, on a result, names its Fetch.
	fetchLabel  = "fetcher.hibernal.dev/fetch"
	keptResults = 5
)

// FetchReconciler makes each run that is due, and counts those that it came too late for.
type FetchReconciler struct {
	client.Client
	// Reader bypasses the cache, which may not yet show the last run.
	Reader   client.Reader
	Recorder events.EventRecorder
}

// SetupWithManager registers the reconciler.
func (r *FetchReconciler) SetupWithManager(manager ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(manager).For(&fetcherv1.Fetch{}).Owns(&corev1.ConfigMap{}).Complete(r)
}

// Reconcile is part of [reconcile.Reconciler].
func (r *FetchReconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	fetch := &fetcherv1.Fetch{}
	if err := r.Reader.Get(ctx, request.NamespacedName, fetch); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if !fetch.DeletionTimestamp.IsZero() {
		if err := r.prune(ctx, fetch, 0); err != nil || !controllerutil.RemoveFinalizer(fetch, finalizer) {
			return ctrl.Result{}, err
		}
		return ctrl.Result{}, r.Update(ctx, fetch)
	}
	if controllerutil.AddFinalizer(fetch, finalizer) {
		if err := r.Update(ctx, fetch); err != nil {
			return ctrl.Result{}, err
		}
	}

	period, now := max(fetch.Spec.PeriodSeconds, 1), time.Now().Unix()
	last := cmp.Or(fetch.Status.LastScheduleTime, &fetch.CreationTimestamp).Unix()
	due := time.Unix(now/period*period, 0)
	if passed := now/period - last/period; passed > 0 {
		fetch.Status.LastScheduleTime = &metav1.Time{Time: due}
		fetch.Status.Missed += passed
		if now-due.Unix() < fetch.Spec.DeadlineSeconds {
			fetch.Status.Missed--
			r.run(ctx, fetch, due)
		}
		if err := r.Status().Update(ctx, fetch); err != nil {
			return ctrl.Result{}, err
		}
	}
	wait := time.Until(due.Add(time.Duration(period) * time.Second))
	return ctrl.Result{RequeueAfter: max(wait, time.Millisecond)}, r.prune(ctx, fetch, keptResults)
}

// run makes one run, and notes its outcome in the status.
func (r *FetchReconciler) run(ctx context.Context, fetch *fetcherv1.Fetch, due time.Time) {
	fetch.Status.Runs++
	fetch.Status.Error = ""
	if err := r.store(ctx, fetch, due); err != nil {
		fetch.Status.Error = err.Error()
		r.Recorder.Eventf(fetch, nil, corev1.EventTypeWarning, "Failed", "Fetch", "%v", err)
		return
	}
	r.Recorder.Eventf(fetch, nil, corev1.EventTypeNormal, "Fetched", "Fetch", "fetched %s", fetch.Spec.URL)
}

func (r *FetchReconciler) store(ctx context.Context, fetch *fetcherv1.Fetch, due time.Time) error {
	late := time.Since(due)
	if fetch.Spec.TimeZone != "" {
		zone, err := time.LoadLocation(fetch.Spec.TimeZone)
		if err != nil {
			return err
		}
		due = due.In(zone)
	}
	digest, err := download(ctx, fetch.Spec)
	if err != nil {
		return err
	}
	result := &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: fetch.Namespace,
			Name:      fmt.Sprint(fetch.Name, "-", due.Unix()),
			Labels:    map[string]string{fetchLabel: fetch.Name},
		},
		Data: map[string]string{"digest": digest, "due": due.Format(time.RFC3339), "lateMillis": fmt.Sprint(late.Milliseconds())},
	}
	if err := ctrl.SetControllerReference(fetch, result, r.Scheme()); err != nil {
		return err
	}
	return client.IgnoreAlreadyExists(r.Create(ctx, result))
}

// prune deletes all but the newest results.
func (r *FetchReconciler) prune(ctx context.Context, fetch *fetcherv1.Fetch, keep int) error {
	var results corev1.ConfigMapList
	err := r.Reader.List(ctx, &results, client.InNamespace(fetch.Namespace), client.MatchingLabels{fetchLabel: fetch.Name})
	if err != nil {
		return err
	}
	slices.SortFunc(results.Items, func(a, b corev1.ConfigMap) int { return cmp.Compare(a.Name, b.Name) })
	for index := range len(results.Items) - keep {
		if err := client.IgnoreNotFound(r.Delete(ctx, &results.Items[index])); err != nil {
			return err
		}
	}
	return nil
}
