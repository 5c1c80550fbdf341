# The account that installs bundles. It comes last, so that it never exists without its binding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: hibernal-installer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, namespace: hibernal-system, name: hibernal-installer}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: hibernal-installer, namespace: hibernal-system}
