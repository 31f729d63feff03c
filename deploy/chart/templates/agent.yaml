{{- $agent := .Values.agent }}
{{- $bootUnit := include "rolewall.bootUnit" . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rolewall.metadata" (list . "agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rolewall.selector" (list . "agent") | nindent 6 }}
  # The kernel goes on enforcing between one pod and the next.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "rolewall.labels" (list . "agent") | nindent 8 }}
      {{- with $agent.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "rolewall.pod" . | nindent 6 }}
      serviceAccountName: rolewall-agent
      priorityClassName: system-node-critical
      nodeSelector: {{ toJson $agent.nodeSelector }}
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 5
      {{- with $bootUnit }}
      initContainers:
        - name: boot-unit
          args: [boot-unit, {{ . }}, --state-dir=/host/state, --unit-dir=/host/units]
          {{- include "rolewall.container" (list $ 0 (list)) | nindent 10 }}
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - {name: state, mountPath: /host/state}
            - {name: units, mountPath: /host/units}
      {{- end }}
      containers:
        - name: agent
          args: [agent]
          {{- include "rolewall.container" (list . 0 (list "NET_ADMIN" "BPF" "PERFMON")) | nindent 10 }}
            - {name: ROLEWALL_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ROLEWALL_BACKEND, value: {{ $agent.backend }}}
            - {name: ROLEWALL_STATE_DIR, value: /host/state}
            - {name: ROLEWALL_PIN_DIR, value: /host/bpf/rolewall}
            - {name: ROLEWALL_LISTEN, value: ":{{ $agent.port }}"}
            {{- with $agent.interfaces }}
            - {name: ROLEWALL_INTERFACE, value: {{ join "," . | quote }}}
            {{- end }}
          ports: [{name: metrics, containerPort: {{ $agent.port }}}]
          # No policy judges loopback.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 2
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - {name: state, mountPath: /host/state}
            # Not under /sys, where the default AppArmor profile forbids writing.
            - {name: bpf, mountPath: /host/bpf, mountPropagation: HostToContainer}
      volumes:
        - {name: state, hostPath: {path: /var/lib/rolewall, type: DirectoryOrCreate}}
        # If no bpffs is mounted there, the agent uses nftables. Mounting one would take CAP_SYS_ADMIN.
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
        {{- if $bootUnit }}
        - {name: units, hostPath: {path: /etc/systemd/system, type: Directory}}
        {{- end }}
