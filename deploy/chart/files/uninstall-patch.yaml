# Turns the agents into programs that remove every trace of rolewall from their nodes.
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    spec:
      containers:
        - name: agent
          args: [uninstall, --stay, --state-dir=/host/state/rolewall]
      volumes:
        # The folder above, since a mount point cannot be removed from within.
        - name: state
          hostPath: {path: /var/lib, type: Directory}
