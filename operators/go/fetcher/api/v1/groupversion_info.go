// Package v1 holds the Fetch resource.
package v1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is that of this package's kinds.
var GroupVersion = schema.GroupVersion{Group: "fetcher.hibernal.dev", Version: "v1"}

// AddToScheme registers them.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &Fetch{}, &FetchList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}
