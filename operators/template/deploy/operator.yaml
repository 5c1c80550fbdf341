apiVersion: v1
kind: Namespace
metadata: {name: "my-operator"}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: "my-operator", namespace: "my-operator"}
---
# hibernal fills in spec.module.
apiVersion: hibernal.dev/v1alpha1
kind: WasmOperator
metadata: {name: "my-operator", namespace: "my-operator"}
spec:
  serviceAccountName: "my-operator"
