apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: ipvs
  annotations:
    rolewall.dev/description: Traffic from pods to Services, for kube-proxy in IPVS mode.
      Pods reach anything on services.
      That includes each socket that listens at all of the node's addresses.
    rolewall.dev/needs: services
spec:
  networks:
    services: []
  ingress:
    # Under IPVS, the Services' addresses are the node's own.
    - {name: ipvs, from: [pods], to: [services], ports: [any]}
