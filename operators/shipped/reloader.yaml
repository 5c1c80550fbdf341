apiVersion: v1
kind: Namespace
metadata: {name: hibernal-reloader}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: reloader, namespace: hibernal-reloader}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "hibernal:reloader"}
rules:
  - apiGroups: [""]
    resources: [configmaps, secrets]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, statefulsets]
    verbs: [get, list, watch, patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "hibernal:reloader"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "hibernal:reloader"}
subjects:
  - {kind: ServiceAccount, name: reloader, namespace: hibernal-reloader}
---
apiVersion: hibernal.dev/v1alpha1
kind: WasmOperator
metadata: {name: reloader, namespace: hibernal-reloader}
spec:
  module: {url: "file:///usr/share/hibernal/operators/reloader.wasm"}
  serviceAccountName: reloader
