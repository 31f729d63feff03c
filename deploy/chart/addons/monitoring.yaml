apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: monitoring
  annotations:
    rolewall.dev/description: What Prometheus scrapes on nodes.
      Nodes and pods reach 2381, 9100, 10249, 10257 and 10259 on every node.
spec:
  ingress:
    - {name: monitoring, from: [nodes, pods], ports: [2381/tcp, 9100/tcp, 10249/tcp, 10257/tcp, 10259/tcp]}
