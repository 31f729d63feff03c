- apiVersion: v1
  kind: Node
  metadata:
    annotations:
      node.alpha.kubernetes.io/ttl: "0"
      volumes.kubernetes.io/controller-managed-attach-detach: "true"
    creationTimestamp: "2026-01-12T16:40:21Z"
    labels:
      beta.kubernetes.io/arch: amd64
      beta.kubernetes.io/os: linux
      kubernetes.io/arch: amd64
      kubernetes.io/hostname: $NAME
      kubernetes.io/os: linux
      pool: $POOL
    name: $NAME
    resourceVersion: "48211907"
    uid: 3f0c9a52-7d41-4b8e-a6c3-91e5d2b7f084
  spec:
    podCIDR: $PODS4
    podCIDRs:
    - $PODS4
    - $PODS6
  status:
    addresses:
    - address: $IPV4
      type: InternalIP
    - address: "$IPV6"
      type: InternalIP
    - address: $NAME
      type: Hostname
    allocatable:
      cpu: "32"
      ephemeral-storage: 1874220312Ki
      hugepages-1Gi: "0"
      hugepages-2Mi: "0"
      memory: 263792184Ki
      pods: "110"
    capacity:
      cpu: "32"
      ephemeral-storage: 1874220312Ki
      hugepages-1Gi: "0"
      hugepages-2Mi: "0"
      memory: 263792184Ki
      pods: "110"
    conditions:
    - lastHeartbeatTime: "2026-03-02T09:14:07Z"
      lastTransitionTime: "2026-01-12T16:40:51Z"
      message: kubelet has sufficient memory available
      reason: KubeletHasSufficientMemory
      status: "False"
      type: MemoryPressure
    - lastHeartbeatTime: "2026-03-02T09:14:07Z"
      lastTransitionTime: "2026-01-12T16:40:51Z"
      message: kubelet has no disk pressure
      reason: KubeletHasNoDiskPressure
      status: "False"
      type: DiskPressure
    - lastHeartbeatTime: "2026-03-02T09:14:07Z"
      lastTransitionTime: "2026-01-12T16:40:51Z"
      message: kubelet has sufficient PID available
      reason: KubeletHasSufficientPID
      status: "False"
      type: PIDPressure
    - lastHeartbeatTime: "2026-03-02T09:14:07Z"
      lastTransitionTime: "2026-01-12T16:40:51Z"
      message: kubelet is posting ready status
      reason: KubeletReady
      status: "True"
      type: Ready
    daemonEndpoints:
      kubeletEndpoint:
        Port: 10250
    images:
    - names:
      - registry.example/cni@sha256:df08d57eecf39eb20ac9177e96c1c14708b9b0872b5a22aa6d7fb225ab182bd4
      - registry.example/cni:v1.0.0
      sizeBytes: 233868631
    - names:
      - registry.example/kube-proxy@sha256:7d7d4eed89b70ea736ca15fa6c6183a27198a1b8cccc12e1944590f415a774e7
      - registry.example/kube-proxy:v1.1.0
      sizeBytes: 131585262
    - names:
      - registry.example/node-exporter@sha256:2303824a4e3dc61fe3195d1a6e978029d4774876cc9aba9d2c60ef85eb96a845
      - registry.example/node-exporter:v1.2.0
      sizeBytes: 36714532
    - names:
      - registry.example/log-shipper@sha256:e7562220aee1d6e38c5633d241fdb4c1716fb104b37b1ab2abd0b7a2254ac0b2
      - registry.example/log-shipper:v1.3.0
      sizeBytes: 242573858
    - names:
      - registry.example/csi-driver@sha256:36c975f75593c1f1a26192dfb50186606de12052a9496b479bc8ea7f63fbbfd9
      - registry.example/csi-driver:v1.4.0
      sizeBytes: 57448287
    - names:
      - registry.example/csi-registrar@sha256:c5055256fd00d8ac7da352c62d1516b67fe59f4c36b3bbd69e2e8e39169316a2
      - registry.example/csi-registrar:v1.5.0
      sizeBytes: 206591269
    - names:
      - registry.example/coredns@sha256:8a32e516d7415be524a7fcec482ad2918f2b6ef2a7f4cb8e2e232b361436b20b
      - registry.example/coredns:v1.6.0
      sizeBytes: 144911953
    - names:
      - registry.example/ingress@sha256:487a0a9a39038de9767bdcbc6f81bf46cd7dcedb81be97d41dd6079d35bd922e
      - registry.example/ingress:v1.7.0
      sizeBytes: 75997353
    - names:
      - registry.example/shop@sha256:8d9001d32c6a703d95921a77115050f33dd823d3f1730bd35215dcbecad6dc20
      - registry.example/shop:v1.8.0
      sizeBytes: 148439069
    - names:
      - registry.example/pause@sha256:6210c0bf05396716df932f0729df69de0533933e5ad9871fd07b61811c4c28df
      - registry.example/pause:v1.9.0
      sizeBytes: 102829067
    nodeInfo:
      architecture: amd64
      bootID: 8b1d6e27-50fa-4c93-b2d8-6a7c0e4f1935
      containerRuntimeVersion: containerd://2.1.4
      kernelVersion: 6.12.48
      kubeProxyVersion: ""
      kubeletVersion: v1.34.1
      machineID: 62c66a7a5dd70c3146618063c344e531
      operatingSystem: linux
      osImage: Debian GNU/Linux 13 (trixie)
      systemUUID: c47e2a90-1b6d-4f35-8e09-d3a5b8c61f72
