apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: metallb
  annotations:
    rolewall.dev/description: MetalLB's speakers, and clients of its addresses.
      Nodes reach 7946 and 7946/udp on every node. Clients reach tcp and udp on vips.
      That leaves out the node's own sockets.
    rolewall.dev/needs: clients,vips
spec:
  networks:
    clients: []
    vips: []
  ingress:
    - {name: metallb-members, from: [nodes], ports: [7946/tcp, 7946/udp]}
    # A node may hold these addresses itself, and then its own sockets answer on them. This rule
    # comes last, so that it takes nothing from a rule that does open such a socket.
    - {name: metallb-vips, priority: 65535, from: [clients], to: [vips], ports: [tcp, udp], forwardOnly: true}
