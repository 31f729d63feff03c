apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: web
  annotations:
    rolewall.dev/description: HTTP and HTTPS at the nodes' own addresses, hostPorts too.
      Anyone reaches 80 and 443 on every node.
spec:
  ingress:
    - {name: web, from: [any], ports: [80/tcp, 443/tcp]}
