apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: pinniped
  annotations:
    rolewall.dev/description: Pinniped's Concierge, on the host network or at routed pod addresses.
      Controllers reach 8443 on every node and pods. Admins reach 8444 on every node and pods.
    rolewall.dev/needs: admins
spec:
  networks:
    admins: []
  ingress:
    # Its default is now 10250, which the kubelet holds on the host and every profile opens to controllers.
    - {name: pinniped-api, from: [controller], to: [self, pods], ports: [8443/tcp]}
    - {name: pinniped-proxy, from: [admins], to: [self, pods], ports: [8444/tcp]}
