package main

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestTheConfigMapGreetsAndBelongsToItsGreeting(t *testing.T) {
	got := configMap(&Greeting{
		ObjectMeta: metav1.ObjectMeta{Name: "first", UID: "1234"},
		Spec:       GreetingSpec{Name: "world"},
	})
	if *got.Name != "greeting-first" || got.Data["message"] != "Hello, world!" {
		t.Errorf("the ConfigMap %s holds %v", *got.Name, got.Data)
	}
	if owner := *got.OwnerReferences[0].UID; owner != "1234" {
		t.Errorf("its owner is %s", owner)
	}
}
