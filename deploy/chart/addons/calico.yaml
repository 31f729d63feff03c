apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: calico
  annotations:
    rolewall.dev/description: Calico's BGP, overlays and Typha, and pods without an overlay.
      Nodes reach 179, 4789/udp, 5473 and ipip on every node. Nodes and pods reach anything on pods.
    rolewall.dev/needs: pods
    rolewall.dev/includes: routed-pods
spec:
  ingress:
    - {name: calico-bgp, from: [nodes], ports: [179/tcp]}
    - {name: calico-overlay, from: [nodes], ports: [ipip, 4789/udp]}
    - {name: calico-typha, from: [nodes], ports: [5473/tcp]}
