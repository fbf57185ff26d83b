{{- define "berth.networkPolicy" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
{{- end }}

{{/* The peer that is these components of the release: (list $ "A, B"). */}}
{{- define "berth.peer" -}}
- podSelector:
    matchLabels:
      {{- include "berth.releaseLabels" (first .) | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [{{ last . }}]}
{{- end }}

{{- define "berth.metricsIngress" -}}
{{- with .Values.networkPolicy.metricsFrom -}}
ingress:
  - ports: [{port: http}]
    from:
      {{- toYaml . | nindent 6 }}
{{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $bundledRedis := not .Values.redis.external.urlSecret -}}
# Egress stays open, because no selector names the API server.
{{ include "berth.networkPolicy" (list . "scheduler") }}
  policyTypes: [Ingress]
  {{- include "berth.metricsIngress" . | nindent 2 }}
---
{{ include "berth.networkPolicy" (list . "worker") }}
  {{- include "berth.metricsIngress" . | nindent 2 }}
  {{- if and $bundledRedis (not .Values.tracing.endpoint) }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 6379}, {port: 26379}]
      to:
        {{- include "berth.peer" (list . "redis") | nindent 8 }}
    {{- if .Values.tracing.jaeger.enabled }}
    - ports: [{port: 4318}]
      to:
        {{- include "berth.peer" (list . "jaeger") | nindent 8 }}
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- end }}
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
{{- if $bundledRedis }}
---
{{ include "berth.networkPolicy" (list . "redis") }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 6379}, {port: 26379}]
      from:
        {{- include "berth.peer" (list . "scheduler, worker, redis") | nindent 8 }}
    {{- if (.Values.staticPod).enabled }}
    # Static pods have their nodes' addresses, which no selector names.
    - ports: [{port: 6379}, {port: 26379}]
      {{- with .Values.staticPod.redisFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
  egress:
    - ports: [{port: 6379}, {port: 26379}]
      to:
        {{- include "berth.peer" (list . "redis") | nindent 8 }}
{{- end }}
{{- if .Values.tracing.jaeger.enabled }}
---
# Its UI has no login, so it is left to the replicas and to kubectl port-forward.
{{ include "berth.networkPolicy" (list . "jaeger") }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 4318}]
      from:
        {{- include "berth.peer" (list . "scheduler, worker") | nindent 8 }}
    - ports: [{port: 16686}]
      from:
        {{- include "berth.peer" (list . "scheduler") | nindent 8 }}
{{- end }}
{{- end }}
