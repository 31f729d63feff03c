{{- define "rolewall.namespace" -}}
{{ .Values.namespace.name | default .Release.Namespace | quote }}
{{- end }}

{{/* The next three take a list of the chart's context and a component's name. */}}
{{- define "rolewall.selector" -}}
app.kubernetes.io/name: rolewall
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "rolewall.labels" -}}
{{ merge (include "rolewall.selector" . | fromYaml) (first .).Values.labels | toYaml }}
{{- end }}

{{- define "rolewall.metadata" -}}
name: rolewall-{{ last . }}
namespace: {{ include "rolewall.namespace" (first .) }}
labels:
  {{- include "rolewall.labels" . | nindent 2 }}
{{- end }}

{{/* Every pod must start before the CNI does. */}}
{{- define "rolewall.pod" -}}
hostNetwork: true
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes a list of the chart's context, a user's id and the capabilities. */}}
{{- define "rolewall.container" -}}
{{- $chart := first . }}
{{- with $chart.Values.image -}}
{{- $version := .digest | empty | ternary (printf ":%s" (.tag | default $chart.Chart.AppVersion)) (printf "@%s" .digest) -}}
image: {{ print .repository $version | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
securityContext:
  runAsUser: {{ index . 1 }}
  runAsGroup: {{ index . 1 }}
  runAsNonRoot: {{ ne (index . 1) 0 }}
  privileged: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  {{- /* Only the agent has capabilities, and only it calls bpf(), which some runtimes' profiles deny. */}}
  {{- $seccomp := and (last .) $chart.Values.agent.seccompProfile | default dict }}
  seccompProfile:
    type: {{ $seccomp.type | default "RuntimeDefault" }}
    {{- /* `helm upgrade --reuse-values` cannot remove a key, and no other type may have this one. */}}
    {{- if eq (toString $seccomp.type) "Localhost" }}
    localhostProfile: {{ quote $seccomp.localhostProfile }}
    {{- end }}
  capabilities: {drop: [ALL], add: [{{ last . | join ", " }}]}
env:
  - {name: ROLEWALL_LOG_LEVEL, value: {{ $chart.Values.logLevel }}}
  - {name: ROLEWALL_LOG_FORMAT, value: {{ $chart.Values.logFormat }}}
  {{- with include "rolewall.apiServers" $chart }}
  - {name: ROLEWALL_API_SERVER, value: {{ quote . }}}
  {{- end }}
{{- end }}

{{/* The Service's address needs kube-proxy, so the pods also get the addresses behind it. */}}
{{- define "rolewall.apiServers" -}}
{{- $servers := .Values.apiServers }}
{{- if not $servers }}
  {{- $slice := lookup "discovery.k8s.io/v1" "EndpointSlice" "default" "kubernetes" }}
  {{- range $slice.endpoints }}
    {{- $host := first .addresses }}
    {{- $host = contains ":" $host | ternary (printf "[%s]" $host) $host }}
    {{- $servers = append $servers (printf "https://%s:%v" $host (first $slice.ports).port) }}
  {{- end }}
{{- end }}
{{- join "," $servers }}
{{- end }}

{{/* Takes a list of the chart's context, a component's name, and the kind of role. */}}
{{- define "rolewall.binding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ last . }}, name: rolewall-{{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: rolewall-{{ index . 1 }}, namespace: {{ include "rolewall.namespace" (first .) }}}
{{- end }}

{{/* The annotations that keep Helm, Argo CD and Flux from deleting an object. Each reads only its own. */}}
{{- define "rolewall.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
argocd.argoproj.io/compare-options: IgnoreExtraneous
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}
