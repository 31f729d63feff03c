apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: node-local-dns
  annotations:
    rolewall.dev/description: DNS from pods to the cache on their node
spec:
  ingress:
    - {name: node-local-dns, from: [pods], ports: [53/tcp, 53/udp]}
