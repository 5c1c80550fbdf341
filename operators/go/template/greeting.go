package main

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var groupVersion = schema.GroupVersion{Group: "my-operator.example.com", Version: "v1"}

// Greeting asks for a ConfigMap with a message. Keep it in step with deploy/crd.yaml.
type Greeting struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   GreetingSpec   `json:"spec"`
	Status GreetingStatus `json:"status,omitzero"`
}

// GreetingSpec is what a user asks for.
type GreetingSpec struct {
	// Name is whom to greet.
	Name string `json:"name"`
}

// GreetingStatus is what the operator has done.
type GreetingStatus struct {
	Message            string `json:"message,omitempty"`
	ObservedGeneration int64  `json:"observedGeneration,omitempty"`
}

// DeepCopyObject implements runtime.Object. A map, slice or pointer that you add must be copied here.
func (g *Greeting) DeepCopyObject() runtime.Object {
	clone := *g
	g.ObjectMeta.DeepCopyInto(&clone.ObjectMeta)
	return &clone
}

// GreetingList is a list of Greetings.
type GreetingList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []Greeting `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (l *GreetingList) DeepCopyObject() runtime.Object {
	clone := GreetingList{l.TypeMeta, *l.ListMeta.DeepCopy(), make([]Greeting, len(l.Items))}
	for index := range l.Items {
		clone.Items[index] = *l.Items[index].DeepCopyObject().(*Greeting)
	}
	return &clone
}

func addToScheme(scheme *runtime.Scheme) {
	scheme.AddKnownTypes(groupVersion, &Greeting{}, &GreetingList{})
	metav1.AddToGroupVersion(scheme, groupVersion)
}
