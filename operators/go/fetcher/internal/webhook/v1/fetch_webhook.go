// Package v1 admits Fetches.
package v1

import (
	"context"
	"net/url"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation/field"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	fetcherv1 "hibernal.dev/operators/go/fetcher/api/v1"
)

// longestName leaves room for a Fetch's name to be a label's value.
const longestName = 63

// SetupFetchWebhookWithManager registers the mutating and the validating webhook.
func SetupFetchWebhookWithManager(manager ctrl.Manager) error {
	return ctrl.NewWebhookManagedBy(manager, &fetcherv1.Fetch{}).WithDefaulter(hooks{}).WithValidator(hooks{}).Complete()
}

type hooks struct{}

func (hooks) Default(_ context.Context, fetch *fetcherv1.Fetch) error {
	if fetch.Spec.PeriodSeconds == 0 {
		fetch.Spec.PeriodSeconds = 60
	}
	if fetch.Spec.DeadlineSeconds == 0 {
		fetch.Spec.DeadlineSeconds = 10
	}
	return nil
}

func (hooks) ValidateCreate(_ context.Context, fetch *fetcherv1.Fetch) (admission.Warnings, error) {
	return nil, validate(fetch)
}

func (hooks) ValidateUpdate(_ context.Context, _, fetch *fetcherv1.Fetch) (admission.Warnings, error) {
	return nil, validate(fetch)
}

func (hooks) ValidateDelete(context.Context, *fetcherv1.Fetch) (admission.Warnings, error) {
	return nil, nil
}

func validate(fetch *fetcherv1.Fetch) error {
	var faults field.ErrorList
	spec := field.NewPath("spec")
	if len(fetch.Name) > longestName {
		faults = append(faults, field.TooLong(field.NewPath("metadata", "name"), fetch.Name, longestName))
	}
	if parsed, err := url.Parse(fetch.Spec.URL); err != nil || parsed.Scheme != "https" || parsed.Host == "" {
		faults = append(faults, field.Invalid(spec.Child("url"), fetch.Spec.URL, "must be an https URL"))
	}
	if _, err := time.LoadLocation(fetch.Spec.TimeZone); err != nil {
		faults = append(faults, field.Invalid(spec.Child("timeZone"), fetch.Spec.TimeZone, "is no known time zone"))
	}
	if len(faults) == 0 {
		return nil
	}
	return apierrors.NewInvalid(fetcherv1.GroupVersion.WithKind("Fetch").GroupKind(), fetch.Name, faults)
}
