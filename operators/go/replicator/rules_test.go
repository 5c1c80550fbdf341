package main

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func marked(namespace, role string, to ...string) metav1.ObjectMeta {
	meta := metav1.ObjectMeta{Namespace: namespace, Name: "a", Labels: map[string]string{roleLabel: role}}
	for _, list := range to {
		meta.Annotations = map[string]string{toAnnotation: list}
	}
	return meta
}

func TestBothSidesMustAgree(t *testing.T) {
	configMap := func(meta metav1.ObjectMeta) client.Object { return &corev1.ConfigMap{ObjectMeta: meta} }
	secret := func(meta metav1.ObjectMeta) client.Object { return &corev1.Secret{ObjectMeta: meta} }
	token := &corev1.Secret{ObjectMeta: marked("x", sourceRole, "*"), Type: corev1.SecretTypeServiceAccountToken}
	plain, other := configMap(marked("x", sourceRole)), configMap(marked("y", sourceRole))

	for name, test := range map[string]struct {
		asks    string
		objects []client.Object
		from    string
	}{
		"by namespace":          {"w,\n x", []client.Object{plain}, "x"},
		"by name":               {"x/a", []client.Object{plain}, "x"},
		"another name":          {"x/b", []client.Object{plain}, ""},
		"not asked for":         {"", []client.Object{plain}, ""},
		"the first listed wins": {"y, x", []client.Object{plain, other}, "y"},
		"a copy is no source":   {"x", []client.Object{configMap(marked("x", copyRole))}, ""},
		"its own namespace":     {"team-1", []client.Object{configMap(marked("team-1", sourceRole))}, ""},
		"an empty list":         {"x", []client.Object{configMap(marked("x", sourceRole, ""))}, ""},
		"a Secret with no list": {"x", []client.Object{secret(marked("x", sourceRole))}, ""},
		"a Secret by pattern":   {"x", []client.Object{secret(marked("x", sourceRole, "[, team-*"))}, "x"},
		"a Secret for others":   {"x", []client.Object{secret(marked("x", sourceRole, "team-2"))}, ""},
		"a token":               {"x", []client.Object{token}, ""},
	} {
		namespace := &corev1.Namespace{}
		namespace.Name, namespace.Annotations = "team-1", map[string]string{fromAnnotation: test.asks}
		from := ""
		if source, found := sources(namespace, test.objects)["a"]; found {
			from = source.GetNamespace()
		}
		if from != test.from {
			t.Errorf("%s: copied from %q, not %q", name, from, test.from)
		}
	}
}
