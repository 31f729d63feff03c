{{- if .Values.namespace.create }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "rolewall.namespace" . }}
  labels:
    # Host networking and host paths need this level.
    pod-security.kubernetes.io/enforce: privileged
    {{- include "rolewall.labels" (list . "namespace") | nindent 4 }}
{{- end }}
