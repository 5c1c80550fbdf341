# Everything that hibernald asks of the API server in its own name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: hibernald}
rules:
  - {apiGroups: [hibernal.dev], resources: [wasmoperators], verbs: [get, list, watch]}
  - {apiGroups: [hibernal.dev], resources: [wasmoperators/status], verbs: [patch]}
  - {apiGroups: [hibernal.dev], resources: [devices], verbs: [get, list, create]}
  - {apiGroups: [hibernal.dev], resources: [devices/status], verbs: [update]}
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [wasmoperators.hibernal.dev, devices.hibernal.dev]
    verbs: [create, patch]
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # This node's labels and address
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # Operators' environment, files and pull secrets, and the front proxy's authority
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [get, list, watch]}
  # Operators and the bundle installer act as their own ServiceAccounts.
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  # Operators' exposed ports, the names that they look up, and the certificates of their webhooks
  - {apiGroups: [""], resources: [services, endpoints], verbs: [get, create, patch, delete]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, create, patch, delete]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [list, watch, patch]
  - {apiGroups: [apiextensions.k8s.io], resources: [customresourcedefinitions], verbs: [list, watch, patch]}
  # The management API
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1alpha1.manage.hibernal.dev]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: hibernald}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hibernald}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "hibernal:nodes"}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: hibernald}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: hibernald, namespace: kube-system}
rules:
  # Whose turn it is to switch its operating system. RBAC cannot limit `create` to a name, but an apply has one.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [hibernal-os-update]
    verbs: [get, create, patch, update]
  - {apiGroups: [""], resources: [services], resourceNames: [hibernal-manage], verbs: [get, create, patch, delete]}
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [hibernal-manage]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: hibernald, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hibernald}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "hibernal:nodes"}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: hibernald}
---
apiVersion: v1
kind: Namespace
metadata: {name: hibernal-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: hibernald, namespace: hibernal-system}
rules:
  # The receipts of bundles
  - {apiGroups: [""], resources: [configmaps], verbs: [create, patch]}
  # Which nodes are alive
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: hibernald, namespace: hibernal-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hibernald}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "hibernal:nodes"}
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: hibernald}
