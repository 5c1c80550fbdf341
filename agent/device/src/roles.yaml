# What `hibernal access grant` gives. An operator has both roles, and an admin is a cluster-admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "hibernal:viewer"}
rules:
  - {apiGroups: [hibernal.dev], resources: [wasmoperators, devices], verbs: [get, list, watch]}
  - apiGroups: [manage.hibernal.dev]
    resources: [bundles, instances, instances/log, hosts/metrics, hosts/status]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [configmaps, events, namespaces, nodes, pods, pods/log, services]
    verbs: [get, list, watch]
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get, list, watch]}
  - {apiGroups: [apiregistration.k8s.io], resources: [apiservices], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "hibernal:operator"}
rules:
  - {apiGroups: [hibernal.dev], resources: [wasmoperators], verbs: [create, update, patch, delete]}
  - {apiGroups: [hibernal.dev], resources: [devices], verbs: [patch]}
  - apiGroups: [manage.hibernal.dev]
    resources: [uploads, uploads/finish, hosts/logs, hosts/reboot, hosts/rollback, hosts/update]
    verbs: [create, get, patch, delete]
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
