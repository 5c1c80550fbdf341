# hibernald fills in each caBundle.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: fetcher}
webhooks:
  - name: default.fetcher.hibernal.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {name: fetcher, namespace: fetcher, path: /mutate-fetcher-hibernal-dev-v1-fetch}}
    rules: [{apiGroups: [fetcher.hibernal.dev], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [fetches]}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: fetcher}
webhooks:
  - name: validate.fetcher.hibernal.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    clientConfig: {service: {name: fetcher, namespace: fetcher, path: /validate-fetcher-hibernal-dev-v1-fetch}}
    rules: [{apiGroups: [fetcher.hibernal.dev], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [fetches]}]
