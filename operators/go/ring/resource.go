package main

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var groupVersion = schema.GroupVersion{Group: "ring.hibernal.dev", Version: "v1"}

func addToScheme(scheme *runtime.Scheme) {
	scheme.AddKnownTypes(groupVersion, &TestResource{}, &TestResourceList{})
	metav1.AddToGroupVersion(scheme, groupVersion)
}

// TestResource is the object that travels round the ring.
type TestResource struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec TestResourceSpec `json:"spec"`
}

// TestResourceSpec is what each operator passes on.
type TestResourceSpec struct {
	Nonce int64 `json:"nonce"`
}

// TestResourceList is a list of TestResources.
type TestResourceList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []TestResource `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (r *TestResource) DeepCopyObject() runtime.Object {
	return &TestResource{TypeMeta: r.TypeMeta, ObjectMeta: *r.ObjectMeta.DeepCopy(), Spec: r.Spec}
}

// DeepCopyObject implements runtime.Object.
func (l *TestResourceList) DeepCopyObject() runtime.Object {
	copied := &TestResourceList{TypeMeta: l.TypeMeta, ListMeta: *l.ListMeta.DeepCopy()}
	for index := range l.Items {
		copied.Items = append(copied.Items, *l.Items[index].DeepCopyObject().(*TestResource))
	}
	return copied
}
