apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: kops-cilium-etcd
  annotations:
    rolewall.dev/description: The etcd that kOps runs for Cilium.
      Workers reach 4003 on controllers.
spec:
  ingress:
    - {name: kops-cilium-etcd, roles: [controller], from: [worker], ports: [4003/tcp]}
