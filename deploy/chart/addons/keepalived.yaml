apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: keepalived
  annotations:
    rolewall.dev/description: VRRP between nodes.
      Nodes reach vrrp on every node.
spec:
  ingress:
    - {name: keepalived, from: [nodes], ports: [vrrp]}
