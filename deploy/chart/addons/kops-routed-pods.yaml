apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: kops-routed-pods
  annotations:
    rolewall.dev/description: Pods without an overlay, for kOps with alias addresses or GCE routes.
      Pods reach tcp, udp, icmp, sctp, esp and ah on workers and workers' pods.
spec:
  ingress:
    - name: kops-routed-pods
      roles: [worker]
      from: [pods]
      to: [self, pods]
      ports: [tcp, udp, icmp, sctp, esp, ah]
