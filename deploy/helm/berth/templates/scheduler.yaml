{{- $this := list . "scheduler" -}}
{{- if not (include "berth.isStatic" $this) }}
{{ include "berth.deployment" $this }}
      containers:
        {{- include "berth.replica" . | nindent 8 }}
{{- if .Values.config }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.metadata" $this | nindent 2 }}
data:
  config.yaml: |
    {{- include "berth.config" . | nindent 4 }}
{{- end }}
{{- end }}
