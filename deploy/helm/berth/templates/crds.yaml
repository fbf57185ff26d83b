{{- if .Values.installCRDs }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
{{- if .Values.installQueueCRDs }}
{{- range splitList "\n---\n" (.Files.Get "files/queue-crds.yaml") }}
{{- /* One that Volcano, or anyone else, has made is left as it is. */}}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" (fromYaml .).metadata.name }}
{{- $owner := dig "metadata" "annotations" dict $found }}
{{- $ours := and (eq (get $owner "meta.helm.sh/release-name") $.Release.Name) (eq (get $owner "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- if or (not $found) $ours }}
---
{{ . }}
{{- end }}
{{- end }}
{{- end }}
