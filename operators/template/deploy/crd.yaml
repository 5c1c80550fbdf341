apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: greetings.my-operator.example.com
spec:
  group: my-operator.example.com
  names: {kind: Greeting, plural: greetings, singular: greeting}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [name]
              properties:
                name: {type: string, minLength: 1, description: Whom to greet.}
            status:
              type: object
              properties:
                message: {type: string, description: What the ConfigMap says.}
                observedGeneration: {type: integer, format: int64}
