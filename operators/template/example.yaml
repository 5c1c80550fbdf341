apiVersion: my-operator.example.com/v1
kind: Greeting
metadata: {name: world, namespace: "my-operator"}
spec:
  name: world
