apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: cilium
  annotations:
    rolewall.dev/description: Cilium's overlay, health checks, Hubble and metrics.
      Nodes reach 4240, 8472/udp and ping on every node.
      Workers and pods reach 4244 and 9962-9965 on every node.
    rolewall.dev/needs: pods
spec:
  ingress:
    - {name: cilium-vxlan, from: [nodes], ports: [8472/udp]}
    - {name: cilium-health, from: [nodes], ports: [4240/tcp, ping]}
    - {name: cilium-hubble, from: [worker, pods], ports: [4244/tcp]}
    - {name: cilium-metrics, from: [worker, pods], ports: [9962-9965/tcp]}
