# What no rule allows is dropped. Replies to a node's own connections need no rule.
apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: cluster
spec:
  roles:
    controller:
      nodeSelector:
        matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: Exists}
      # A machine that is still joining has no Node, and is known by its address.
      cidrs: [10.20.0.0/28, "fd20::/124"]
    worker:
      nodeSelector:
        matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
      cidrs: [10.20.1.0/24, "fd20::1:0/112"]
  networks:
    office: [10.20.8.0/24, "fd20::8:0/112"]
  ingress:
    - {name: ssh, from: [office], ports: [22/tcp]}
    - {name: apiserver, roles: [controller], from: [any], ports: [6443/tcp]}
    - {name: etcd, roles: [controller], from: [controller], ports: [2379-2380/tcp]}
    - {name: kubelet, from: [nodes, pods], ports: [10250/tcp]}
    - {name: vxlan, from: [nodes], ports: [4789/udp, 8472/udp]}
    - {name: health, from: [nodes], ports: [4240/tcp, ping]}
    - {name: metrics, from: [nodes, pods], ports: [9790/tcp]}
    - {name: web, roles: [worker], from: [any], ports: [80/tcp, 443/tcp]}
    - {name: kubelet-read-only, action: deny, priority: 0, from: [any], ports: [10255/tcp]}
