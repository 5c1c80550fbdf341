package main

import (
	"path"
	"slices"
	"strings"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const (
	// roleLabel marks a source that may be copied, or a copy that belongs to the replicator.
	roleLabel  = "hibernal.dev/replicate"
	sourceRole = "true"
	copyRole   = "copy"
	// toAnnotation lists the namespaces, or patterns of them, that a source may go to.
	toAnnotation = "hibernal.dev/replicate-to"
	// fromAnnotation lists what a namespace asks for, each as NAMESPACE or NAMESPACE/NAME.
	fromAnnotation = "hibernal.dev/replicate-from"
	// originAnnotation names a copy's source.
	originAnnotation = "hibernal.dev/replicated-from"
)

func entries(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// rank says whether a namespace asks for an object, and how early in its list.
func rank(namespace *corev1.Namespace, object client.Object) (int, bool) {
	index := slices.IndexFunc(entries(namespace.Annotations[fromAnnotation]), func(entry string) bool {
		return entry == object.GetNamespace() || entry == client.ObjectKeyFromObject(object).String()
	})
	return index, index >= 0
}

// offered says whether an object may be copied into a namespace. Without a list, only a ConfigMap may.
func offered(object client.Object, namespace string) bool {
	secret, isSecret := object.(*corev1.Secret)
	// A token would mean nothing in another namespace, and the token controller deletes it there.
	if isSecret && secret.Type == corev1.SecretTypeServiceAccountToken {
		return false
	}
	if object.GetLabels()[roleLabel] != sourceRole || object.GetNamespace() == namespace {
		return false
	}
	patterns, listed := object.GetAnnotations()[toAnnotation]
	if !listed {
		return !isSecret
	}
	return slices.ContainsFunc(entries(patterns), func(pattern string) bool {
		matches, _ := path.Match(pattern, namespace)
		return matches
	})
}

// sources gives, by name, the objects of one kind that a namespace should have a copy of.
func sources(namespace *corev1.Namespace, objects []client.Object) map[string]client.Object {
	chosen, ranks := map[string]client.Object{}, map[string]int{}
	for _, object := range objects {
		index, asks := rank(namespace, object)
		best, taken := ranks[object.GetName()]
		if asks && offered(object, namespace.Name) && (!taken || index < best) {
			chosen[object.GetName()], ranks[object.GetName()] = object, index
		}
	}
	return chosen
}

// withContent gives an object with the source's data and the metadata of a copy, added to that of base.
// The source's labels and annotations stay behind: they would tell its tools that the copy is theirs.
func withContent(base metav1.ObjectMeta, source client.Object) client.Object {
	meta := *base.DeepCopy()
	metav1.SetMetaDataLabel(&meta, roleLabel, copyRole)
	metav1.SetMetaDataAnnotation(&meta, originAnnotation, client.ObjectKeyFromObject(source).String())
	if secret, ok := source.(*corev1.Secret); ok {
		return &corev1.Secret{ObjectMeta: meta, Type: secret.Type, Data: secret.Data}
	}
	configMap := source.(*corev1.ConfigMap)
	return &corev1.ConfigMap{ObjectMeta: meta, Data: configMap.Data, BinaryData: configMap.BinaryData}
}
