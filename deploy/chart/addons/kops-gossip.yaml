apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: kops-gossip
  annotations:
    rolewall.dev/description: Gossip DNS of kOps.
      Workers reach 3993, 3993/udp, 4000 and 4000/udp on controllers.
spec:
  ingress:
    - name: kops-gossip
      roles: [controller]
      from: [worker]
      ports: [3993/tcp, 3993/udp, 4000/tcp, 4000/udp]
