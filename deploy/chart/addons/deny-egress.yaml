apiVersion: rolewall.dev/v1alpha1
kind: RolePolicy
metadata:
  name: deny-egress
  annotations:
    rolewall.dev/description: No egress but to the cluster and to upstreams.
      It opens nothing that arrives.
    rolewall.dev/needs: upstreams
spec:
  networks:
    # DNS, NTP, registries, and any address in front of the API server.
    upstreams: []
  egress:
    - {name: deny-egress-cluster, to: [nodes, pods], ports: [any]}
    - {name: deny-egress-upstreams, to: [upstreams], ports: [any]}
    - {name: deny-egress, action: deny, priority: 65535, to: [any], ports: [any]}
