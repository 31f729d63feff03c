apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: wireguard
  annotations:
    rolewall.dev/description: WireGuard between nodes, for Flannel, Calico and Cilium.
      Nodes reach 51820-51821/udp and 51871/udp on every node.
spec:
  ingress:
    - {name: wireguard, from: [nodes], ports: [51820-51821/udp, 51871/udp]}
