{{- $this := list . "scheduler" -}}
{{- if include "berth.isStatic" $this }}
{{- $name := include "berth.name" . }}
{{- $external := .Values.redis.external }}
{{- if $external.passwordSecret }}
{{- fail "A static pod reads no Secret: put the password in the URL of redis.external.urlSecret" }}
{{- end }}
{{- if and .Values.tracing.jaeger.enabled (not .Values.tracing.endpoint) }}
{{- fail "A static pod does not use the cluster's DNS: set tracing.endpoint to an address that the nodes can reach" }}
{{- end }}
{{ include "berth.metricsService" $this }}
---
# What deploy/static-pod.sh puts on a node. A static pod can refer to no object of the API.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.metadata" (list . "static-pod") | nindent 2 }}
data:
  # Each line is FILE SECRET KEY.
  secrets: |
    {{- with $external.urlSecret }}
    redis-url {{ . }} url
    {{- with $external.caSecret }}
    redis/ca.crt {{ . }} ca.crt
    {{- end }}
    {{- with $external.clientCertificateSecret }}
    redis-client/tls.crt {{ . }} tls.crt
    redis-client/tls.key {{ . }} tls.key
    {{- end }}
    {{- else }}
    redis-password {{ .Values.redis.passwordSecret | default (printf "%s-redis" $name) }} password
    {{- end }}
  # The Services of the bundled Redis.
  sentinels: |
    {{- if not $external.urlSecret }}
    {{- range until (include "berth.redisMembers" . | int) }}
    {{ $name }}-redis-{{ . }}
    {{- end }}
    {{- end }}
  config: |
    {{- include "berth.config" . | nindent 4 }}
  manifest: |
    apiVersion: v1
    kind: Pod
    metadata:
      name: {{ $name }}
      namespace: {{ quote .Release.Namespace }}
      {{- include "berth.podMetadata" (list . (dict "berth/installed-at" "INSTALLED_AT") "scheduler") | nindent 6 }}
    spec:
      # Berth starts before the network plugin, which it has to place.
      hostNetwork: true
      enableServiceLinks: false
      priorityClassName: system-node-critical
      priority: 2000001000
      # Only root may read kube-scheduler's kubeconfig.
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: kubeconfig, hostPath: {path: /etc/kubernetes/scheduler.conf, type: File}}
        - {name: files, hostPath: {path: /etc/kubernetes/berth, type: Directory}}
        {{- with .Values.scheduler.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        {{- include "berth.replica" . | nindent 8 }}
{{- end }}
