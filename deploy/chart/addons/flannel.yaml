apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: flannel
  annotations:
    rolewall.dev/description: Flannel's VXLAN.
      Nodes reach 4789/udp and 8472/udp on every node.
spec:
  ingress:
    # The port differs by distribution.
    - {name: flannel-vxlan, from: [nodes], ports: [4789/udp, 8472/udp]}
