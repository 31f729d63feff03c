{{- /* What some distributions ask for before they admit the pods. */}}
{{- if ne (include "rolewall.namespace" .) (quote "kube-system") }}
---
# GKE admits a critical priority class outside kube-system only where a quota names it. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "rolewall.metadata" (list . "agent") | nindent 2 }}
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
{{- end }}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
---
# No lesser SCC of OpenShift's allows the host's network together with a seccomp profile and a fixed user.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rolewall.metadata" (list . "scc") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:openshift:scc:privileged"}
subjects:
  {{- range list "agent" "controller" "uninstall" }}
  - {kind: ServiceAccount, name: rolewall-{{ . }}, namespace: {{ include "rolewall.namespace" $ }}}
  {{- end }}
{{- end }}
