apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: routed-pods
  annotations:
    rolewall.dev/description: Traffic to pods on a network without an overlay
spec:
  ingress:
    - {name: routed-pods, from: [nodes, pods], to: [pods], ports: [any]}
