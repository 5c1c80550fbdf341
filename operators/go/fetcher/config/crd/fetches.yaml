apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: fetches.fetcher.hibernal.dev}
spec:
  group: fetcher.hibernal.dev
  names: {kind: Fetch, plural: fetches}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [url]
              properties:
                url: {type: string}
                authorities: {type: string}
                periodSeconds: {type: integer, minimum: 1, maximum: 31536000}
                deadlineSeconds: {type: integer, minimum: 1}
                timeZone: {type: string}
            status:
              type: object
              properties:
                lastScheduleTime: {type: string, format: date-time}
                runs: {type: integer}
                missed: {type: integer}
                error: {type: string}
