apiVersion: v1
kind: Namespace
metadata: {name: hibernal-replicator}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: replicator, namespace: hibernal-replicator}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "hibernal:replicator"}
rules:
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "hibernal:replicator"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "hibernal:replicator"}
subjects:
  - {kind: ServiceAccount, name: replicator, namespace: hibernal-replicator}
---
apiVersion: hibernal.dev/v1alpha1
kind: WasmOperator
metadata: {name: replicator, namespace: hibernal-replicator}
spec:
  module: {url: "file:///usr/share/hibernal/operators/replicator.wasm"}
  serviceAccountName: replicator
