apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: kops-routed-pods
  annotations:
    rolewall.dev/description: Pods to workers, for kOps with alias addresses or GCE routes
spec:
  ingress:
    - {name: kops-routed-pods, roles: [worker], from: [pods], ports: [tcp, udp, icmp, sctp, esp, ah]}
