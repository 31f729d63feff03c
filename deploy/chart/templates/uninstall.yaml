{{- /* These exist only during `helm uninstall`, so no standing account can change the DaemonSet. */}}
{{- define "rolewall.hook" -}}
metadata:
  {{- include "rolewall.metadata" (list (first .) "uninstall") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: {{ last . | quote }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}
apiVersion: v1
kind: ServiceAccount
{{ include "rolewall.hook" (list . 0) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "rolewall.hook" (list . 0) }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [rolewall-agent], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "rolewall.hook" (list . 1) }}
{{ include "rolewall.binding" (list . "uninstall" "Role") }}
---
apiVersion: batch/v1
kind: Job
{{ include "rolewall.hook" (list . 2) }}
spec:
  # Within the time that Helm waits, so that it cleans up after a failure.
  activeDeadlineSeconds: 280
  template:
    metadata:
      labels:
        {{- include "rolewall.labels" (list . "uninstall") | nindent 8 }}
    spec:
      {{- include "rolewall.pod" . | nindent 6 }}
      serviceAccountName: rolewall-uninstall
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: [{operator: Exists, effect: NoSchedule}]
      restartPolicy: OnFailure
      containers:
        - name: uninstall
          args:
            - roll-out
            - rolewall-agent
            - --patch
            - {{ .Files.Get "files/uninstall-patch.yaml" | fromYaml | toJson | quote }}
          {{- include "rolewall.container" (list . 65532 (list)) | nindent 10 }}
          resources: {{ toJson .Values.controller.resources }}
