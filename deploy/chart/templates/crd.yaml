{{- $crd := .Files.Get "files/crd.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "rolewall.labels" (list . "crd") | fromYaml) }}
{{- /* Deleting it would delete the policies. */}}
{{- $_ = set $crd.metadata "annotations" (include "rolewall.keep" . | fromYaml) }}
{{- toYaml $crd }}
