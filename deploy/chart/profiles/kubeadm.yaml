apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: kubeadm
  annotations:
    rolewall.dev/description: The ports of a kubeadm cluster, less its pod network.
      Admins reach 22 on every node. Nodes, pods, admins and load-balancers reach 6443 on controllers.
      Controllers reach 2379-2380 on controllers.
      Nodes and pods reach 9790 and 10250 on every node. Nodes reach 10256 and ping on every node.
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
  networks:
    admins: []
    load-balancers: []
  ingress:
    - {name: ssh, from: [admins], ports: [22/tcp]}
    - {name: apiserver, roles: [controller], from: [nodes, pods, admins, load-balancers], ports: [6443/tcp]}
    - {name: etcd, roles: [controller], from: [controller], ports: [2379-2380/tcp]}
    - {name: kubelet, from: [nodes, pods], ports: [10250/tcp]}
    - {name: kube-proxy, from: [nodes], ports: [10256/tcp]}
    - {name: metrics, from: [nodes, pods], ports: [9790/tcp]}
    - {name: ping, from: [nodes], ports: [ping]}
