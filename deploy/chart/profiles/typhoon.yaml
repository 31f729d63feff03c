apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: typhoon
  annotations:
    rolewall.dev/description: Typhoon's security groups.
      Anyone reaches 22 and 6443 on controllers. Anyone reaches 80 and 443 on workers.
      Controllers reach 2379-2380 on controllers. Controllers reach 22 on workers.
      Workers and pods reach 2381, 10251-10252, 10257 and 10259 on controllers.
      Workers and pods reach 9100 and 10249 on every node. Nodes and pods reach 9790 and 10250 on every node.
      Nodes reach 4789/udp, 8472/udp and icmp on every node. Load-balancers reach anything on every node.
    rolewall.dev/needs: controller
spec:
  roles:
    # Typhoon's kubelets label themselves, so a label proves nothing.
    controller:
      cidrs: []
    worker:
      nodeSelector:
        matchExpressions:
          - {key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}
          - {key: node.kubernetes.io/controller, operator: DoesNotExist}
  networks:
    # Health probes only, since they may reach every port: 168.63.129.16 on Azure.
    load-balancers: []
  ingress:
    - {name: ssh, roles: [controller], from: [any], ports: [22/tcp]}
    - {name: apiserver, roles: [controller], from: [any], ports: [6443/tcp]}
    - {name: etcd, roles: [controller], from: [controller], ports: [2379-2380/tcp]}
    # The scheduler and the controller manager had 10251-10252 until Kubernetes moved them.
    - name: control-metrics
      roles: [controller]
      from: [worker, pods]
      ports: [2381/tcp, 10251-10252/tcp, 10257/tcp, 10259/tcp]
    - {name: worker-ssh, roles: [worker], from: [controller], ports: [22/tcp]}
    - {name: http, roles: [worker], from: [any], ports: [80/tcp, 443/tcp]}
    - {name: kubelet, from: [controller, worker, pods], ports: [10250/tcp]}
    - {name: node-metrics, from: [worker, pods], ports: [9100/tcp, 10249/tcp]}
    - {name: metrics, from: [nodes, pods], ports: [9790/tcp]}
    - {name: vxlan, from: [controller, worker], ports: [4789/udp, 8472/udp]}
    - {name: icmp, from: [controller, worker], ports: [icmp]}
    - {name: load-balancers, from: [load-balancers], ports: [any]}
