apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: node-local-dns
  annotations:
    rolewall.dev/description: The DNS cache on a pod's node.
      Pods reach 53 and 53/udp on every node.
spec:
  ingress:
    - {name: node-local-dns, from: [pods], ports: [53/tcp, 53/udp]}
