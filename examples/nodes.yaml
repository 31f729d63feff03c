# As from `kubectl get nodes -o yaml`, less the fields that rolewall does not read.
apiVersion: v1
items:
  - kind: Node
    metadata:
      name: controller-a
      labels: {node-role.kubernetes.io/control-plane: ""}
    spec: {podCIDRs: [10.244.0.0/24, "fd44::/64"]}
    status:
      addresses: [{type: InternalIP, address: 10.20.0.1}, {type: InternalIP, address: "fd20::1"}]
  - kind: Node
    metadata: {name: worker-a}
    spec: {podCIDRs: [10.244.1.0/24, "fd44:0:0:1::/64"]}
    status:
      addresses: [{type: InternalIP, address: 10.20.1.1}, {type: InternalIP, address: "fd20::1:1"}]
  - kind: Node
    # Outside the role's cidrs: only the selector makes it a worker.
    metadata: {name: worker-b}
    spec: {podCIDRs: [10.244.2.0/24]}
    status:
      addresses: [{type: InternalIP, address: 10.20.5.1}, {type: InternalIP, address: "fd20::5:1"}]
kind: List
