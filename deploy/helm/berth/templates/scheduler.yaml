{{- $this := list . "scheduler" -}}
{{ include "berth.deployment" $this }}
      containers:
        - name: scheduler
          args:
            - run
            - --ui-listen=127.0.0.1:{{ .Values.scheduler.uiPort }}
            - --lock-ttl={{ .Values.scheduler.lockTTLSeconds }}
            {{- if .Values.config }}
            - --config=/etc/berth/config/config.yaml
            {{- end }}
            {{- if .Values.force }}
            - --force
            {{- end }}
            {{- with .Values.tracing.jaegerURL | default (ternary "http://localhost:16686" "" .Values.tracing.jaeger.enabled) }}
            - {{ printf "--jaeger-url=%s" . | quote }}
            {{- end }}
            {{- include "berth.args" $this | nindent 12 }}
          {{- include "berth.container" $this | nindent 10 }}
          # Ready means able to take over, so a standby is ready.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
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
