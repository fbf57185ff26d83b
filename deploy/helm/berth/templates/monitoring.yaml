{{- define "berth.monitoringMetadata" -}}
{{ include "berth.metadata" (list . "monitoring") }}
  {{- with .Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "berth.monitoringMetadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "berth.releaseLabels" . | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [scheduler, worker]}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
{{- end }}

{{- if .Values.monitoring.alerts }}
{{- $rules := include "berth.scopedFile" (list . "files/alerts.yaml") | fromYaml }}
{{- range $group := $rules.groups }}
{{- $kept := list }}
{{- range $group.rules }}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "scheduler" $.Values.schedulerName) }}
{{- if or $.Values.worker.replicas (ne .alert "BerthWorkerFallback") }}
{{- $kept = append $kept . }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $kept }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "berth.monitoringMetadata" . | nindent 2 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.monitoringMetadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{ .Release.Namespace }}-{{ include "berth.name" . }}.json: |
    {{- include "berth.scopedFile" (list . "files/dashboard.json") | trim | nindent 4 }}
{{- end }}
