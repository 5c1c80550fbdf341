apiVersion: v1
kind: Namespace
metadata: {name: fetcher}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: fetcher, namespace: fetcher}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fetcher}
rules:
  - {apiGroups: [fetcher.hibernal.dev], resources: [fetches], verbs: [get, list, watch, update]}
  - {apiGroups: [fetcher.hibernal.dev], resources: [fetches/status, fetches/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch, create, delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fetcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fetcher}
subjects: [{kind: ServiceAccount, name: fetcher, namespace: fetcher}]
