# One ring operator, with all that it needs. The test fills in the digest.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: Namespace, metadata: {name: hibernal-test}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: hibernal-test-out}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: ring, namespace: hibernal-test}}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: testresources.ring.hibernal.dev}
    spec:
      group: ring.hibernal.dev
      scope: Namespaced
      names: {kind: TestResource, plural: testresources}
      versions:
        - name: v1
          served: true
          storage: true
          schema:
            openAPIV3Schema:
              type: object
              properties:
                spec: {type: object, properties: {nonce: {type: integer, format: int64}}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRole
    metadata: {name: hibernal-test}
    rules:
      - {apiGroups: [ring.hibernal.dev], resources: [testresources], verbs: [get, list, watch, create, patch]}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: hibernal-test}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hibernal-test}
    subjects: [{kind: ServiceAccount, name: ring, namespace: hibernal-test}]
  - apiVersion: hibernal.dev/v1alpha1
    kind: WasmOperator
    metadata: {name: ring, namespace: hibernal-test}
    spec:
      module: {digest: DIGEST}
      serviceAccountName: ring
      env:
        - {name: IN_NAMESPACE, value: hibernal-test}
        - {name: OUT_NAMESPACE, value: hibernal-test-out}
        - {name: HEAP_MIB, value: "1"}
      idle: {policy: Fixed, after: 2s}
