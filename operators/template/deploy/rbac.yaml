apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "my-operator:operator"
rules:
  - apiGroups: [my-operator.example.com]
    resources: [greetings]
    verbs: [get, list, watch]
  - apiGroups: [my-operator.example.com]
    resources: [greetings/status, greetings/finalizers]
    verbs: [patch, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "my-operator:operator"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "my-operator:operator"}
subjects:
  - {kind: ServiceAccount, name: "my-operator", namespace: "my-operator"}
