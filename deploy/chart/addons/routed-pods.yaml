apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: routed-pods
  annotations:
    rolewall.dev/description: Traffic to pods on a network without an overlay.
      Nodes and pods reach anything on pods.
spec:
  ingress:
    - {name: routed-pods, from: [nodes, pods], to: [pods], ports: [any]}
