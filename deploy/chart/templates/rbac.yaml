{{- range $component := list "agent" "controller" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rolewall.metadata" (list $ $component) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rolewall-{{ $component }}
  labels:
    {{- include "rolewall.labels" (list $ $component) | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [rolewall.dev], resources: [rolepolicies], verbs: [list, watch]}
  {{- if eq $component "controller" }}
  - {apiGroups: [rolewall.dev], resources: [rolepolicies/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: rolewall-{{ $component }}
  labels:
    {{- include "rolewall.labels" (list $ $component) | nindent 4 }}
{{ include "rolewall.binding" (list $ $component "ClusterRole") }}
{{- end }}
---
# Events about an object that has no namespace go in the default one.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rolewall-agent
  namespace: default
  labels:
    {{- include "rolewall.labels" (list . "agent") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rolewall-agent
  namespace: default
  labels:
    {{- include "rolewall.labels" (list . "agent") | nindent 4 }}
{{ include "rolewall.binding" (list . "agent" "Role") }}
