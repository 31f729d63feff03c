apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: k3s
  annotations:
    rolewall.dev/description: The ports of K3s, with its bundled Flannel and ingress
    rolewall.dev/needs: admins
spec:
  roles:
    controller:
      nodeSelector:
        matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    worker:
      nodeSelector:
        matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
    # A server that runs only etcd lacks the control-plane label.
    etcd:
      nodeSelector:
        matchExpressions:
          - {key: node-role.kubernetes.io/etcd, operator: Exists}
  networks:
    admins: []
    load-balancers: []
  ingress:
    - {name: ssh, from: [admins], ports: [22/tcp]}
    # Others join through this port even on a server that runs only etcd.
    - name: apiserver
      roles: [controller, etcd]
      from: [nodes, pods, admins, load-balancers]
      ports: [6443/tcp]
    - {name: etcd, roles: [controller, etcd], from: [controller, etcd], ports: [2379-2380/tcp]}
    - {name: kubelet, from: [nodes, pods], ports: [10250/tcp]}
    - {name: metrics, from: [worker, pods], ports: [9790/tcp]}
    - {name: vxlan, from: [nodes], ports: [8472/udp]}
    - {name: ping, from: [nodes], ports: [ping]}
    - {name: http, from: [any], ports: [80/tcp, 443/tcp]}
