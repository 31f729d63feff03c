# Made by `cargo xtask manifests`. Do not edit.
---
apiVersion: v1
kind: Namespace
metadata:
  name: "rolewall"
  labels:
    # Host networking and host paths need this level.
    pod-security.kubernetes.io/enforce: privileged
    app.kubernetes.io/component: namespace
    app.kubernetes.io/name: rolewall
---
# GKE admits a critical priority class outside kube-system only where a quota names it. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: rolewall-agent
  namespace: "rolewall"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rolewall-agent
  namespace: "rolewall"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rolewall-controller
  namespace: "rolewall"
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/name: rolewall
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/compare-options: IgnoreExtraneous
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    helm.sh/resource-policy: keep
    kustomize.toolkit.fluxcd.io/prune: disabled
  labels:
    app.kubernetes.io/component: crd
    app.kubernetes.io/name: rolewall
  name: rolepolicies.rolewall.dev
spec:
  group: rolewall.dev
  names:
    kind: RolePolicy
    plural: rolepolicies
    singular: rolepolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.mode
      name: Mode
      type: string
    - jsonPath: .status.conditions[?(@.type=="Accepted")].status
      name: Accepted
      type: string
    - jsonPath: .status.nodes
      name: Nodes
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.type=="InForce")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A firewall policy for the cluster's nodes, by role. All policies
          are merged.
        properties:
          spec:
            description: Who may reach what on the nodes. What no rule allows is dropped.
            properties:
              allowLockout:
                description: Lifelines that the policy may cut. An agent refuses a
                  policy that cuts any other.
                items:
                  enum:
                  - api
                  - kubelet
                  - etcd
                  - ssh
                  - overlay
                  type: string
                nullable: true
                type: array
              confine:
                additionalProperties:
                  description: All that one team's policy may open or close.
                  nullable: true
                  properties:
                    namespaces:
                      description: The namespaces whose Services and hostPorts its
                        rules may follow. Left out, none.
                      items:
                        type: string
                      nullable: true
                      type: array
                    ports:
                      description: The ports of the nodes that its rules may be about.
                        Left out, none.
                      items:
                        pattern: ^ *((\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])(
                          *- *(\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?
                          */ *([tT][cC][pP]|[uU][dD][pP]|[sS][cC][tT][pP])|[tT][cC][pP]|[uU][dD][pP]|[sS][cC][tT][pP]|[eE][sS][pP]|[aA][hH]|[iI][pP][iI][pP]|[gG][rR][eE]|[vV][rR][rR][pP]|[aA][nN][yY]|[pP][iI][nN][gG]|[iI][cC][mM][pP]|[iI][cC][mM][pP][vV]6|[iI][pP]
                          */ *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)|[iI][cC][mM][pP]([vV]6)?(
                          */ *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){1,2}) *$
                        type: string
                      nullable: true
                      type: array
                  type: object
                description: Limits on other policies, by their names. What such a
                  policy says beyond its limits is ignored.
                nullable: true
                type: object
              egress:
                description: Rules for what leaves. What none matches passes, and
                  so do replies to what was let in.
                items:
                  description: Allows or denies some traffic. An empty list matches
                    nothing.
                  properties:
                    action:
                      description: allow, the default, or deny. At equal priority,
                        deny wins.
                      enum:
                      - deny
                      - allow
                      nullable: true
                      type: string
                    description:
                      description: Free text, which explain shows.
                      maxLength: 4096
                      nullable: true
                      type: string
                    except:
                      description: |-
                        Names and addresses that are left out of an ingress rule's from, or an egress rule's to. Later rules still
                        see them.
                      items:
                        pattern: ^([^:/.]+|[^:/]*[^:/\d.* -][^:/]*| *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *)$
                        type: string
                      nullable: true
                      type: array
                    expires:
                      description: When the rule stops applying, such as 2030-01-31T12:00:00Z.
                      format: date-time
                      nullable: true
                      type: string
                    forwardOnly:
                      description: |-
                        Whether what this ingress rule lets in is dropped if it turns out to be for one of the node's own
                        sockets. It keeps a rule for floating addresses from opening the node that holds them.
                      nullable: true
                      type: boolean
                    from:
                      description: |-
                        The packet's source: roles, networks, workloads, addresses, CIDRs, ranges, or the built-in any, nodes and
                        pods. Left out of an egress rule, any address.
                      items:
                        pattern: ^([^:/.]+|[^:/]*[^:/\d.* -][^:/]*| *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *)$
                        type: string
                      nullable: true
                      type: array
                    hostPorts:
                      description: |-
                        In place of to and ports: the hostPorts of these workloads' pods, and the container ports of those on the
                        host's network, on the nodes where they run.
                      items:
                        type: string
                      nullable: true
                      type: array
                    interfaces:
                      description: Globs of the links that the packet arrives on,
                        or for egress leaves by. Left out, every link.
                      items:
                        pattern: ^ *[^\s/:,]+ *$
                        type: string
                      nullable: true
                      type: array
                    limit:
                      description: |-
                        How many new flows each source may open, such as 10/second or 3/minute, with a burst of as many. The rest
                        are dropped, and open flows go on.
                      nullable: true
                      pattern: ^ *([1-9]\d{0,5}|1000000) */ *([sS][eE][cC][oO][nN][dD]|[mM][iI][nN][uU][tT][eE]|[hH][oO][uU][rR])
                        *$
                      type: string
                    log:
                      description: Whether to write matches to the agent's log, at
                        a limited rate.
                      nullable: true
                      type: boolean
                    name:
                      description: Unique in its policy. It is the rule label of the
                        metrics.
                      maxLength: 253
                      minLength: 1
                      type: string
                    ports:
                      description: |-
                        Ports such as 22/tcp and 2379-2380/tcp; protocols such as udp, esp and ip/89; ICMP types and codes such as
                        icmp/3/4 and icmpv6/128; ping; or any.
                      items:
                        pattern: ^ *((\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])(
                          *- *(\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?
                          */ *([tT][cC][pP]|[uU][dD][pP]|[sS][cC][tT][pP])|[tT][cC][pP]|[uU][dD][pP]|[sS][cC][tT][pP]|[eE][sS][pP]|[aA][hH]|[iI][pP][iI][pP]|[gG][rR][eE]|[vV][rR][rR][pP]|[aA][nN][yY]|[pP][iI][nN][gG]|[iI][cC][mM][pP]|[iI][cC][mM][pP][vV]6|[iI][pP]
                          */ *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)|[iI][cC][mM][pP]([vV]6)?(
                          */ *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){1,2}) *$
                        type: string
                      type: array
                    priority:
                      description: The matching rule with the lowest priority wins.
                        The default is 1000.
                      format: int32
                      maximum: 65535
                      minimum: 0
                      nullable: true
                      type: integer
                    roles:
                      description: The roles of the nodes that enforce the rule. Left
                        out, every node.
                      items:
                        type: string
                      nullable: true
                      type: array
                    services:
                      description: |-
                        In place of to and ports: these Services' ports on their load balancer addresses, their NodePorts and
                        their health check ports. {} is every Service.
                      nullable: true
                      properties:
                        namespaceSelector:
                          description: The labels of the Services' namespaces.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Requirements that an object must all meet.
                              items:
                                properties:
                                  key:
                                    description: The label's name.
                                    type: string
                                  operator:
                                    description: In, NotIn, Exists or DoesNotExist.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: For In and NotIn.
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                                x-kubernetes-validations:
                                - message: In and NotIn need values, and Exists and
                                    DoesNotExist take none
                                  rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                    && size(self.values) > 0)
                              nullable: true
                              type: array
                            matchLabels:
                              additionalProperties:
                                nullable: true
                                type: string
                              description: Labels that an object must have. Write
                                an empty value as "".
                              nullable: true
                              type: object
                              x-kubernetes-validations:
                              - message: write a label's empty value as "", or an
                                  empty selector, {}, to select all
                                rule: size(self) > 0
                          type: object
                        namespaces:
                          description: The names of the Services' namespaces.
                          items:
                            type: string
                          nullable: true
                          type: array
                        selector:
                          description: The labels of the Services themselves.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Requirements that an object must all meet.
                              items:
                                properties:
                                  key:
                                    description: The label's name.
                                    type: string
                                  operator:
                                    description: In, NotIn, Exists or DoesNotExist.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: For In and NotIn.
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                                x-kubernetes-validations:
                                - message: In and NotIn need values, and Exists and
                                    DoesNotExist take none
                                  rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                    && size(self.values) > 0)
                              nullable: true
                              type: array
                            matchLabels:
                              additionalProperties:
                                nullable: true
                                type: string
                              description: Labels that an object must have. Write
                                an empty value as "".
                              nullable: true
                              type: object
                              x-kubernetes-validations:
                              - message: write a label's empty value as "", or an
                                  empty selector, {}, to select all
                                rule: size(self) > 0
                          type: object
                        types:
                          description: LoadBalancer, NodePort or both.
                          items:
                            enum:
                            - LoadBalancer
                            - NodePort
                            type: string
                          nullable: true
                          type: array
                      type: object
                    to:
                      description: |-
                        The packet's destination, written like from. In an ingress rule, self is the node itself. Left out,
                        an ingress rule that allows is for self, and one that denies is for any address.
                      items:
                        pattern: ^([^:/.]+|[^:/]*[^:/\d.* -][^:/]*| *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *)$
                        type: string
                      type: array
                  required:
                  - name
                  - to
                  - ports
                  type: object
                  x-kubernetes-validations:
                  - message: limit is for a rule that allows
                    rule: '!has(self.limit) || !has(self.action) || self.action ==
                      ''allow'''
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              ingress:
                description: Rules for what arrives. Replies to the node's own connections
                  need none.
                items:
                  description: Allows or denies some traffic. An empty list matches
                    nothing.
                  properties:
                    action:
                      description: allow, the default, or deny. At equal priority,
                        deny wins.
                      enum:
                      - deny
                      - allow
                      nullable: true
                      type: string
                    description:
                      description: Free text, which explain shows.
                      maxLength: 4096
                      nullable: true
                      type: string
                    except:
                      description: |-
                        Names and addresses that are left out of an ingress rule's from, or an egress rule's to. Later rules still
                        see them.
                      items:
                        pattern: ^([^:/.]+|[^:/]*[^:/\d.* -][^:/]*| *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *)$
                        type: string
                      nullable: true
                      type: array
                    expires:
                      description: When the rule stops applying, such as 2030-01-31T12:00:00Z.
                      format: date-time
                      nullable: true
                      type: string
                    forwardOnly:
                      description: |-
                        Whether what this ingress rule lets in is dropped if it turns out to be for one of the node's own
                        sockets. It keeps a rule for floating addresses from opening the node that holds them.
                      nullable: true
                      type: boolean
                    from:
                      description: |-
                        The packet's source: roles, networks, workloads, addresses, CIDRs, ranges, or the built-in any, nodes and
                        pods. Left out of an egress rule, any address.
                      items:
                        pattern: ^([^:/.]+|[^:/]*[^:/\d.* -][^:/]*| *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *)$
                        type: string
                      type: array
                    hostPorts:
                      description: |-
                        In place of to and ports: the hostPorts of these workloads' pods, and the container ports of those on the
                        host's network, on the nodes where they run.
                      items:
                        type: string
                      nullable: true
                      type: array
                    interfaces:
                      description: Globs of the links that the packet arrives on,
                        or for egress leaves by. Left out, every link.
                      items:
                        pattern: ^ *[^\s/:,]+ *$
                        type: string
                      nullable: true
                      type: array
                    limit:
                      description: |-
                        How many new flows each source may open, such as 10/second or 3/minute, with a burst of as many. The rest
                        are dropped, and open flows go on.
                      nullable: true
                      pattern: ^ *([1-9]\d{0,5}|1000000) */ *([sS][eE][cC][oO][nN][dD]|[mM][iI][nN][uU][tT][eE]|[hH][oO][uU][rR])
                        *$
                      type: string
                    log:
                      description: Whether to write matches to the agent's log, at
                        a limited rate.
                      nullable: true
                      type: boolean
                    name:
                      description: Unique in its policy. It is the rule label of the
                        metrics.
                      maxLength: 253
                      minLength: 1
                      type: string
                    ports:
                      description: |-
                        Ports such as 22/tcp and 2379-2380/tcp; protocols such as udp, esp and ip/89; ICMP types and codes such as
                        icmp/3/4 and icmpv6/128; ping; or any.
                      items:
                        pattern: ^ *((\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])(
                          *- *(\d{1,4}|[0-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?
                          */ *([tT][cC][pP]|[uU][dD][pP]|[sS][cC][tT][pP])|[tT][cC][pP]|[uU][dD][pP]|[sS][cC][tT][pP]|[eE][sS][pP]|[aA][hH]|[iI][pP][iI][pP]|[gG][rR][eE]|[vV][rR][rR][pP]|[aA][nN][yY]|[pP][iI][nN][gG]|[iI][cC][mM][pP]|[iI][cC][mM][pP][vV]6|[iI][pP]
                          */ *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)|[iI][cC][mM][pP]([vV]6)?(
                          */ *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){1,2}) *$
                        type: string
                      type: array
                    priority:
                      description: The matching rule with the lowest priority wins.
                        The default is 1000.
                      format: int32
                      maximum: 65535
                      minimum: 0
                      nullable: true
                      type: integer
                    roles:
                      description: The roles of the nodes that enforce the rule. Left
                        out, every node.
                      items:
                        type: string
                      nullable: true
                      type: array
                    services:
                      description: |-
                        In place of to and ports: these Services' ports on their load balancer addresses, their NodePorts and
                        their health check ports. {} is every Service.
                      nullable: true
                      properties:
                        namespaceSelector:
                          description: The labels of the Services' namespaces.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Requirements that an object must all meet.
                              items:
                                properties:
                                  key:
                                    description: The label's name.
                                    type: string
                                  operator:
                                    description: In, NotIn, Exists or DoesNotExist.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: For In and NotIn.
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                                x-kubernetes-validations:
                                - message: In and NotIn need values, and Exists and
                                    DoesNotExist take none
                                  rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                    && size(self.values) > 0)
                              nullable: true
                              type: array
                            matchLabels:
                              additionalProperties:
                                nullable: true
                                type: string
                              description: Labels that an object must have. Write
                                an empty value as "".
                              nullable: true
                              type: object
                              x-kubernetes-validations:
                              - message: write a label's empty value as "", or an
                                  empty selector, {}, to select all
                                rule: size(self) > 0
                          type: object
                        namespaces:
                          description: The names of the Services' namespaces.
                          items:
                            type: string
                          nullable: true
                          type: array
                        selector:
                          description: The labels of the Services themselves.
                          nullable: true
                          properties:
                            matchExpressions:
                              description: Requirements that an object must all meet.
                              items:
                                properties:
                                  key:
                                    description: The label's name.
                                    type: string
                                  operator:
                                    description: In, NotIn, Exists or DoesNotExist.
                                    enum:
                                    - In
                                    - NotIn
                                    - Exists
                                    - DoesNotExist
                                    type: string
                                  values:
                                    description: For In and NotIn.
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                                x-kubernetes-validations:
                                - message: In and NotIn need values, and Exists and
                                    DoesNotExist take none
                                  rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                    && size(self.values) > 0)
                              nullable: true
                              type: array
                            matchLabels:
                              additionalProperties:
                                nullable: true
                                type: string
                              description: Labels that an object must have. Write
                                an empty value as "".
                              nullable: true
                              type: object
                              x-kubernetes-validations:
                              - message: write a label's empty value as "", or an
                                  empty selector, {}, to select all
                                rule: size(self) > 0
                          type: object
                        types:
                          description: LoadBalancer, NodePort or both.
                          items:
                            enum:
                            - LoadBalancer
                            - NodePort
                            type: string
                          nullable: true
                          type: array
                      type: object
                    to:
                      description: |-
                        The packet's destination, written like from. In an ingress rule, self is the node itself. Left out,
                        an ingress rule that allows is for self, and one that denies is for any address.
                      items:
                        pattern: ^([^:/.]+|[^:/]*[^:/\d.* -][^:/]*| *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *)$
                        type: string
                      nullable: true
                      type: array
                  required:
                  - name
                  - from
                  type: object
                  x-kubernetes-validations:
                  - message: limit is for a rule that allows
                    rule: '!has(self.limit) || !has(self.action) || self.action ==
                      ''allow'''
                  - message: a rule needs ports, or else one of services and hostPorts
                      in place of to and ports
                    rule: 'has(self.ports) ? !has(self.services) && !has(self.hostPorts)
                      : !has(self.to) && has(self.services) != has(self.hostPorts)'
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              mode:
                default: Enforce
                description: Enforce drops what is not allowed. Audit drops nothing,
                  and counts what would be dropped.
                enum:
                - Enforce
                - Audit
                nullable: true
                type: string
              networks:
                additionalProperties:
                  items:
                    pattern: ^ *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                      *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                      *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *$
                    type: string
                  nullable: true
                  type: array
                description: Lists of addresses, CIDRs and ranges, by name. All policies
                  share these names.
                nullable: true
                type: object
                x-kubernetes-validations:
                - message: any and nodes are built in
                  rule: '!(''any'' in self || ''nodes'' in self)'
              roles:
                additionalProperties:
                  description: A node has the role if its Node matches the selector,
                    or one of its addresses lies in cidrs.
                  properties:
                    cidrs:
                      description: Addresses that have the role, so that a machine
                        can join before it has a Node.
                      items:
                        pattern: ^ *((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3}(/(3[0-2]|[0-2]?\d)|
                          *- *(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)){3})?|[0-9a-fA-F]*:[0-9a-fA-F:.]+(/(12[0-8]|1[01]\d|\d?\d)|
                          *- *[0-9a-fA-F]*:[0-9a-fA-F:.]+)?) *$
                        type: string
                      nullable: true
                      type: array
                    nodeSelector:
                      description: The Nodes that have the role. An empty selector
                        is every Node.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: Requirements that an object must all meet.
                          items:
                            properties:
                              key:
                                description: The label's name.
                                type: string
                              operator:
                                description: In, NotIn, Exists or DoesNotExist.
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: For In and NotIn.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values, and Exists and DoesNotExist
                                take none
                              rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                && size(self.values) > 0)
                          nullable: true
                          type: array
                        matchLabels:
                          additionalProperties:
                            nullable: true
                            type: string
                          description: Labels that an object must have. Write an empty
                            value as "".
                          nullable: true
                          type: object
                          x-kubernetes-validations:
                          - message: write a label's empty value as "", or an empty
                              selector, {}, to select all
                            rule: size(self) > 0
                      type: object
                  type: object
                  x-kubernetes-validations:
                  - message: a role needs nodeSelector, cidrs or both
                    rule: has(self.nodeSelector) || has(self.cidrs)
                description: Groups of nodes, by name. All policies share these names.
                nullable: true
                type: object
                x-kubernetes-validations:
                - message: any, nodes and pods are built in
                  rule: '!(''any'' in self || ''nodes'' in self || ''pods'' in self)'
              rollout:
                description: Takes each edit of this policy to the nodes in waves.
                  Left out, all nodes take it at once.
                nullable: true
                properties:
                  pause:
                    description: How long each wave must hold before the next, such
                      as 30s or 1h. The default is 2m.
                    nullable: true
                    pattern: ^(\d+[hms] ?)+$
                    type: string
                  waves:
                    description: How many nodes have the edit after each wave, as
                      a number or a percentage. The default is [1, 10%, 100%].
                    items:
                      anyOf:
                      - type: integer
                      - type: string
                      minimum: 1
                      pattern: ^(100|[1-9]\d?)%$
                      x-kubernetes-int-or-string: true
                    nullable: true
                    type: array
                type: object
              workloads:
                additionalProperties:
                  description: A pod belongs to the workload if it meets each field
                    that is given.
                  properties:
                    namespaceSelector:
                      description: The labels of the pods' namespaces.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: Requirements that an object must all meet.
                          items:
                            properties:
                              key:
                                description: The label's name.
                                type: string
                              operator:
                                description: In, NotIn, Exists or DoesNotExist.
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: For In and NotIn.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values, and Exists and DoesNotExist
                                take none
                              rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                && size(self.values) > 0)
                          nullable: true
                          type: array
                        matchLabels:
                          additionalProperties:
                            nullable: true
                            type: string
                          description: Labels that an object must have. Write an empty
                            value as "".
                          nullable: true
                          type: object
                          x-kubernetes-validations:
                          - message: write a label's empty value as "", or an empty
                              selector, {}, to select all
                            rule: size(self) > 0
                      type: object
                    namespaces:
                      description: The names of the pods' namespaces.
                      items:
                        type: string
                      nullable: true
                      type: array
                    podSelector:
                      description: The labels of the pods. Left out, all the pods
                        of those namespaces.
                      nullable: true
                      properties:
                        matchExpressions:
                          description: Requirements that an object must all meet.
                          items:
                            properties:
                              key:
                                description: The label's name.
                                type: string
                              operator:
                                description: In, NotIn, Exists or DoesNotExist.
                                enum:
                                - In
                                - NotIn
                                - Exists
                                - DoesNotExist
                                type: string
                              values:
                                description: For In and NotIn.
                                items:
                                  type: string
                                type: array
                            required:
                            - key
                            - operator
                            type: object
                            x-kubernetes-validations:
                            - message: In and NotIn need values, and Exists and DoesNotExist
                                take none
                              rule: (self.operator in ['In', 'NotIn']) == (has(self.values)
                                && size(self.values) > 0)
                          nullable: true
                          type: array
                        matchLabels:
                          additionalProperties:
                            nullable: true
                            type: string
                          description: Labels that an object must have. Write an empty
                            value as "".
                          nullable: true
                          type: object
                          x-kubernetes-validations:
                          - message: write a label's empty value as "", or an empty
                              selector, {}, to select all
                            rule: size(self) > 0
                      type: object
                    roles:
                      description: The roles of the nodes that the pods run on. Left
                        out, any node.
                      items:
                        type: string
                      nullable: true
                      type: array
                  type: object
                  x-kubernetes-validations:
                  - message: a workload needs namespaces or namespaceSelector
                    rule: has(self.namespaces) || has(self.namespaceSelector)
                description: Groups of pods, by name, for from and hostPorts. All
                  policies share these names.
                nullable: true
                type: object
                x-kubernetes-validations:
                - message: any, nodes and pods are built in
                  rule: '!(''any'' in self || ''nodes'' in self || ''pods'' in self)'
            type: object
          status:
            description: What rolewall makes of the policy.
            properties:
              conditions:
                description: Accepted is True if the policy is valid. InForce is True
                  once every node holds this generation.
                items:
                  properties:
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    message:
                      description: The first error, or the nodes that lack this generation
                        and why.
                      type: string
                    observedGeneration:
                      description: The generation that this condition is about.
                      format: int64
                      type: integer
                    reason:
                      description: Valid or Invalid. For InForce, AllNodes, Invalid,
                        RollingOut, Halted, Aborted, Refused, Silent or Pending.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    type:
                      description: Accepted or InForce.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                type: array
              errors:
                description: While the policy has errors, the nodes keep its last
                  good generation.
                items:
                  type: string
                type: array
              lastAccepted:
                description: The last spec that was valid and needs no more of a rollout,
                  as JSON. Nodes go back to it.
                nullable: true
                type: string
              nodes:
                default: ""
                description: How many nodes hold this generation, out of those that
                  should run an agent, such as 58/60.
                type: string
              nodesDesired:
                description: How many nodes should run an agent.
                format: int64
                type: integer
              nodesInForce:
                description: How many nodes hold this generation.
                format: int64
                type: integer
              observedGeneration:
                description: The generation that this status is about.
                format: int64
                type: integer
              roles:
                description: The roles that this policy defines.
                items:
                  properties:
                    members:
                      description: How many Nodes have the role.
                      format: int64
                      type: integer
                    name:
                      description: The role's name.
                      type: string
                  required:
                  - name
                  - members
                  type: object
                type: array
              rollout:
                description: How far the newest edit has come, until it has reached
                  every node.
                nullable: true
                properties:
                  approvedNodes:
                    description: How many of the first of those nodes have been approved,
                      and so can no longer halt the rollout.
                    format: int64
                    type: integer
                  generation:
                    description: The generation that is being rolled out.
                    format: int64
                    type: integer
                  held:
                    description: When the last node of the wave took the edit, in
                      seconds since 1970.
                    format: int64
                    nullable: true
                    type: integer
                  message:
                    description: What the rollout waits for, or why it has stopped.
                    type: string
                  nodes:
                    description: The nodes of the waves so far, except the last wave.
                    items:
                      type: string
                    type: array
                  phase:
                    description: Progressing, Halted or Aborted. Unless it is Progressing,
                      every node goes back to lastAccepted.
                    enum:
                    - Progressing
                    - Halted
                    - Aborted
                    type: string
                  started:
                    description: When the wave began, in seconds since 1970.
                    format: int64
                    type: integer
                  wave:
                    description: The wave that is under way, counted from 1.
                    format: int64
                    type: integer
                  waves:
                    description: How many waves there are. The last is every node.
                    format: int64
                    type: integer
                required:
                - generation
                - phase
                - wave
                - waves
                - nodes
                - approvedNodes
                - started
                - message
                type: object
              warnings:
                description: What is likely to be a mistake, though it stops nothing.
                items:
                  type: string
                type: array
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/component: crd
    app.kubernetes.io/name: rolewall
  name: nodestatuses.rolewall.dev
spec:
  group: rolewall.dev
  names:
    kind: NodeStatus
    plural: nodestatuses
    singular: nodestatus
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.mode
      name: Mode
      type: string
    - jsonPath: .status.revision
      name: Revision
      type: string
    - jsonPath: .heartbeat
      name: Heartbeat
      type: date
    - jsonPath: .status.refusals[0]
      name: Refusal
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What one agent says of its own node. It has the Node's name.
        properties:
          heartbeat:
            description: When the agent last wrote this object.
            format: date-time
            type: string
          status:
            description: What the node's agent last said.
            properties:
              backends:
                description: The backends of the uplinks.
                items:
                  type: string
                type: array
              cuts:
                description: The live traffic that the node lost by an edit that is
                  on trial or in a rollout.
                items:
                  type: string
                type: array
              cutsSsh:
                description: Whether some of that traffic is SSH.
                type: boolean
              heartbeatSeconds:
                description: How often the agent writes this object when nothing changes.
                format: int64
                type: integer
              lacking:
                additionalProperties:
                  type: string
                description: A digest of each policy that the node should hold and
                  does not, by its name.
                type: object
              mode:
                default: None
                description: Enforce, Audit, or None if the kernel does not hold a
                  policy on every uplink.
                enum:
                - Enforce
                - Audit
                - None
                type: string
              pod:
                default: ""
                description: The agent's pod, as NAMESPACE/NAME.
                type: string
              policies:
                additionalProperties:
                  type: string
                description: A digest of each policy in force, by its name.
                type: object
              refusals:
                description: Why the newest input is not in force.
                items:
                  type: string
                type: array
              revision:
                default: ""
                description: A digest of all the policies in force.
                type: string
              version:
                default: ""
                description: The agent's version.
                type: string
            type: object
            x-kubernetes-map-type: atomic
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  labels:
    app.kubernetes.io/component: crd
    app.kubernetes.io/name: rolewall
  name: nodeslices.rolewall.dev
spec:
  group: rolewall.dev
  names:
    kind: NodeSlice
    plural: nodeslices
    singular: nodeslice
  scope: Cluster
  versions:
  - name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Some of a large cluster's Nodes, cut down to what the agents
          need. The controller writes it.
        properties:
          data:
            description: The Nodes, in a format that is rolewall's own.
            type: string
        type: object
    served: true
    storage: true
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rolewall-agent
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [rolewall.dev], resources: [rolepolicies], verbs: [list, watch]}
  # An agent reads each of these only while a policy uses it, and of the Pods only its own node's.
  - {apiGroups: [""], resources: [pods, services, namespaces], verbs: [list, watch]}
  - {apiGroups: [rolewall.dev], resources: [nodeslices], verbs: [list, watch]}
  # An admission policy keeps each agent to the object of its own node.
  - {apiGroups: [rolewall.dev], resources: [nodestatuses], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rolewall-controller
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/name: rolewall
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [rolewall.dev], resources: [rolepolicies], verbs: [list, watch]}
  # An agent reads each of these only while a policy uses it, and of the Pods only its own node's.
  - {apiGroups: [""], resources: [pods, services, namespaces], verbs: [list, watch]}
  - {apiGroups: [rolewall.dev], resources: [rolepolicies/status], verbs: [patch]}
  - {apiGroups: [rolewall.dev], resources: [nodeslices], verbs: [list, create, patch, delete]}
  - {apiGroups: [rolewall.dev], resources: [nodestatuses], verbs: [list, watch, delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rolewall-agent
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rolewall-agent}
subjects:
  - {kind: ServiceAccount, name: rolewall-agent, namespace: "rolewall"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rolewall-controller
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/name: rolewall
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: rolewall-controller}
subjects:
  - {kind: ServiceAccount, name: rolewall-controller, namespace: "rolewall"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rolewall-agent
  namespace: default
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
rules:
  # Where the API servers are, for the lock-out guard.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
  # Events about an object that has no namespace go in the default one.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rolewall-controller
  namespace: default
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/name: rolewall
rules:
  # Where the API servers are, for the lock-out guard.
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rolewall-agent
  namespace: default
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rolewall-agent}
subjects:
  - {kind: ServiceAccount, name: rolewall-agent, namespace: "rolewall"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rolewall-controller
  namespace: default
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/name: rolewall
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: rolewall-controller}
subjects:
  - {kind: ServiceAccount, name: rolewall-controller, namespace: "rolewall"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rolewall-agent
  namespace: "rolewall"
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rolewall
      app.kubernetes.io/component: agent
  # The kernel goes on enforcing between one pod and the next.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: "10%"}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: rolewall
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      hostNetwork: true
      enableServiceLinks: false
      serviceAccountName: rolewall-agent
      priorityClassName: system-node-critical
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 5
      # SELinux lets an ordinary container neither load eBPF programs nor write to the host's folders.
      securityContext:
        seLinuxOptions: {type: spc_t, level: s0}
      initContainers:
        - name: boot-unit
          args: [boot-unit, install, --state-dir=/host/state, --unit-dir=/host/etc/systemd/system, --init-dir=/host/init]
          image: "localhost/rolewall:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            runAsNonRoot: false
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities: {drop: [ALL], add: []}
          env:
            - {name: ROLEWALL_LOG_LEVEL, value: info}
            - {name: ROLEWALL_LOG_FORMAT, value: json}
            - {name: ROLEWALL_BOOT_OUTCOME, value: /boot-unit/outcome}
          resources: {"limits":{"memory":"320Mi"},"requests":{"cpu":"20m","memory":"64Mi"}}
          volumeMounts:
            - {name: state, mountPath: /host/state}
            - {name: units, mountPath: /host/etc}
            - {name: init, mountPath: /host/init, readOnly: true}
            - {name: boot-unit, mountPath: /boot-unit}
      containers:
        - name: agent
          args: [agent]
          image: "localhost/rolewall:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            runAsNonRoot: false
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities: {drop: [ALL], add: [NET_ADMIN, BPF, PERFMON]}
          env:
            - {name: ROLEWALL_LOG_LEVEL, value: info}
            - {name: ROLEWALL_LOG_FORMAT, value: json}
            - {name: ROLEWALL_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ROLEWALL_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ROLEWALL_BACKEND, value: auto}
            - {name: ROLEWALL_STATE_DIR, value: /host/state}
            - {name: ROLEWALL_PIN_DIR, value: /host/bpf/rolewall}
            - {name: ROLEWALL_BOOT_OUTCOME, value: /boot-unit/outcome}
            - {name: ROLEWALL_LISTEN, value: ":9790"}
          ports: [{name: metrics, containerPort: 9790}]
          # No policy filters loopback.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 2
          resources: {"limits":{"memory":"320Mi"},"requests":{"cpu":"20m","memory":"64Mi"}}
          volumeMounts:
            - {name: state, mountPath: /host/state}
            # Not under /sys, where the default AppArmor profile forbids writing.
            # It asks for no propagation, which a runtime refuses on a host whose mounts are private.
            - {name: bpf, mountPath: /host/bpf}
            - {name: boot-unit, mountPath: /boot-unit, readOnly: true}
      volumes:
        - {name: state, hostPath: {path: /var/lib/rolewall, type: DirectoryOrCreate}}
        # If no bpffs is mounted there, the agent uses nftables. Mounting one would take CAP_SYS_ADMIN.
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        # Not every host has /etc/systemd, and the pod must start on all.
        - {name: units, hostPath: {path: /etc, type: Directory}}
        - {name: init, hostPath: {path: /proc/1, type: Directory}}
        # In memory, so that it can tell of a full disk.
        - {name: boot-unit, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rolewall-controller
  namespace: "rolewall"
  labels:
    app.kubernetes.io/component: controller
    app.kubernetes.io/name: rolewall
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: rolewall
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/name: rolewall
    spec:
      hostNetwork: true
      enableServiceLinks: false
      serviceAccountName: rolewall-controller
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{operator: Exists, effect: NoSchedule}]
      containers:
        - name: controller
          args: [controller]
          image: "localhost/rolewall:0.2.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            runAsNonRoot: true
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities: {drop: [ALL], add: []}
          env:
            - {name: ROLEWALL_LOG_LEVEL, value: info}
            - {name: ROLEWALL_LOG_FORMAT, value: json}
            - {name: ROLEWALL_AGENT_NODE_SELECTOR, value: "{\"kubernetes.io/os\":\"linux\"}"}
          resources: {"limits":{"memory":"320Mi"},"requests":{"cpu":"10m","memory":"32Mi"}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rolewall-node-status
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [rolewall.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [nodestatuses]}
  matchConditions:
    - {name: is-an-agent, expression: "request.userInfo.username == \"system:serviceaccount:rolewall:rolewall-agent\""}
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may write only the NodeStatus of its own node
    # The commands run a program in the pod that the status names.
    - expression: >-
        object.?status.?pod.orValue('') in [''] +
        request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([]).map(name, "rolewall" + '/' + name)
      message: an agent may name only its own pod
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rolewall-node-status
  labels:
    app.kubernetes.io/component: agent
    app.kubernetes.io/name: rolewall
spec:
  policyName: rolewall-node-status
  validationActions: [Deny]
