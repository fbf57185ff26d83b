{{- if .Values.tracing.jaeger.enabled }}
{{- $this := list . "jaeger" }}
{{- /* Traces are not worth preempting anyone's pod for. */}}
{{- $settings := omit (include "berth.podSettings" $this | fromYaml) "priorityClassName" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" $this | nindent 2 }}
spec:
  selector:
    {{- include "berth.labels" $this | nindent 4 }}
  ports:
    - {name: otlp-http, port: 4318}
    - {name: ui, port: 16686}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" $this | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "berth.labels" $this | nindent 6 }}
  template:
    metadata:
      {{- include "berth.podMetadata" (list . dict "jaeger") | nindent 6 }}
    spec:
      enableServiceLinks: false
      {{- toYaml $settings | nindent 6 }}
      containers:
        - name: jaeger
          image: {{ quote .Values.tracing.jaeger.image }}
          env:
            - {name: TMPDIR, value: {{ include "berth.scratch" . }}}
          ports:
            - {name: otlp-http, containerPort: 4318}
            - {name: ui, containerPort: 16686}
          readinessProbe:
            httpGet: {path: /status, port: 13133}
          resources:
            {{- toYaml .Values.tracing.jaeger.resources | nindent 12 }}
          {{- include "berth.containerSecurity" . | nindent 10 }}
{{- end }}
