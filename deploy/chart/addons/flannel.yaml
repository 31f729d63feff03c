apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: flannel
  annotations:
    rolewall.dev/description: Flannel's VXLAN
spec:
  ingress:
    # The port differs by distribution.
    - {name: flannel-vxlan, from: [nodes], ports: [4789/udp, 8472/udp]}
