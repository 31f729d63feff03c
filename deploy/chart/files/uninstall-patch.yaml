# Turns the agents into programs that remove every trace of rolewall from their nodes.
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    spec:
      initContainers: null
      containers:
        - name: agent
          args: [uninstall, --stay, --state-dir=/host/state/rolewall, --unit-dir=/host/etc/systemd/system]
          volumeMounts: [{name: units, mountPath: /host/etc}]
      volumes:
        # The folder above, since a mount point cannot be removed from within.
        - name: state
          hostPath: {path: /var/lib, type: Directory}
        # An older DaemonSet lacks this volume.
        - name: units
          hostPath: {path: /etc, type: Directory}
