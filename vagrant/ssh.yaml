apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: vagrant
spec:
  ingress:
    - {name: vagrant-ssh, from: [any], ports: [22/tcp]}
