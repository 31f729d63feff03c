apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: kops
  annotations:
    rolewall.dev/description: The firewall of kOps on GCE.
      Admins reach 22 on every node. Workers, pods and admins reach 443 on controllers.
      Workers reach 3988 on controllers. Workers and pods reach 10250 on every node.
      Nodes and pods reach 9790 on every node. Load-balancers reach tcp on controllers.
      Controllers reach tcp, udp, icmp, sctp, esp and ah on every node and pods.
      Workers reach tcp, udp, icmp, sctp, esp and ah on workers and workers' pods.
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
    # Health probes only, since they may reach etcd. On GCE: 35.191.0.0/16, 130.211.0.0/22,
    # 209.85.152.0/22 and 209.85.204.0/22.
    load-balancers: []
  ingress:
    - {name: ssh, from: [admins], ports: [22/tcp]}
    - {name: apiserver, roles: [controller], from: [worker, pods, admins], ports: [443/tcp]}
    - {name: kops-controller, roles: [controller], from: [worker], ports: [3988/tcp]}
    - {name: kubelet, from: [worker, pods], ports: [10250/tcp]}
    - {name: metrics, from: [nodes, pods], ports: [9790/tcp]}
    # Where pods are routed with no overlay, these two are how nodes reach them.
    - name: controllers
      roles: [controller]
      from: [controller]
      to: [self, pods]
      ports: [tcp, udp, icmp, sctp, esp, ah]
    - name: workers
      roles: [worker]
      from: [controller, worker]
      to: [self, pods]
      ports: [tcp, udp, icmp, sctp, esp, ah]
    - {name: load-balancers, roles: [controller], from: [load-balancers], ports: [tcp]}
