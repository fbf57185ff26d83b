{{/* What the replicas' and the workers' pods have in common. */}}

{{- define "berth.image" -}}
{{- with .Values.image }}
{{- $repository := required "Set image.repository to where you pushed the image built from deploy/Dockerfile" .repository -}}
image: {{ ternary (printf "%s@%s" $repository .digest) (printf "%s:%s" $repository (.tag | default $.Chart.AppVersion)) (ne .digest "") | quote }}
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
{{- end }}

{{- define "berth.config" -}}
{{- merge (deepCopy .Values.config) (dict "apiVersion" "kubescheduler.config.k8s.io/v1" "kind" "KubeSchedulerConfiguration") | toYaml }}
{{- end }}

{{/* Takes (list $ COMPONENT), as do the templates below. */}}
{{- define "berth.isStatic" -}}
{{- if and (eq (last .) "scheduler") ((first .).Values.staticPod).enabled }}true{{ end }}
{{- end }}

{{- define "berth.args" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) -}}
- --id=$(POD_NAME)
- --listen=$(POD_IP):{{ $own.port }}
- --log-format={{ $.Values.log.format }}
- --log-level={{ $.Values.log.level }}
{{- range $own.extraArgs }}
{{- if regexMatch "^--redis(=|$)" . }}
{{- fail "Anyone on the node can read a process's arguments: give the Redis URL in redis.external.urlSecret" }}
{{- end }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "berth.container" -}}
{{- $ := first . }}
{{- $own := get $.Values (last .) -}}
{{ include "berth.image" $ }}
env:
  {{- include "berth.podIdentity" $ | nindent 2 }}
  - {name: TMPDIR, value: {{ include "berth.scratch" $ }}}
  # Variables rather than flags, so that `kubectl exec ... berth status` has them too.
  - {name: BERTH_SCHEDULER_NAME, value: {{ quote $.Values.schedulerName }}}
  {{- if eq (last .) "scheduler" }}
  - {name: BERTH_LEASE_NAMESPACE, value: {{ quote $.Values.leaseNamespace }}}
  {{- end }}
  {{- if include "berth.isStatic" . }}
  - {name: KUBECONFIG, value: /etc/kubernetes/scheduler.conf}
  - {name: BERTH_REDIS, value: "file:/etc/berth/redis-url"}
  {{- else if $.Values.redis.external.urlSecret }}
  - name: BERTH_REDIS
    valueFrom: {secretKeyRef: {name: {{ quote $.Values.redis.external.urlSecret }}, key: url}}
  {{- with $.Values.redis.external.passwordSecret }}
  - name: BERTH_REDIS_PASSWORD
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
  {{- end }}
  {{- else }}
  {{- $sentinels := list }}
  {{- range include "berth.redisServices" $ | fromJsonArray }}
  {{- $sentinels = append $sentinels (printf "$(%s_HOST):$(%s_PORT_SENTINEL)" . .) }}
  {{- end }}
  - name: REDIS_PASSWORD
    {{- include "berth.redisPassword" $ | nindent 4 }}
  - name: BERTH_REDIS
    value: sentinel://:$(REDIS_PASSWORD)@{{ join "," $sentinels }}/berth?sentinel_password=$(REDIS_PASSWORD)
  {{- end }}
  {{- if or $.Values.tracing.endpoint $.Values.tracing.jaeger.enabled }}
  - name: OTEL_EXPORTER_OTLP_ENDPOINT
    value: {{ $.Values.tracing.endpoint | default (printf "http://%s-jaeger:4318" (include "berth.name" $)) | quote }}
  {{- end }}
  {{- with $.Values.tracing.jaegerQueryURL | default (ternary (printf "http://%s-jaeger:16686" (include "berth.name" $)) "" $.Values.tracing.jaeger.enabled) }}
  - name: BERTH_JAEGER_QUERY_URL
    value: {{ quote . }}
  {{- end }}
  {{- with $own.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
ports:
  - {name: http, containerPort: {{ $own.port }}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 60
# Fails when the process is wedged, never because Redis or the API server is away.
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
resources:
  {{- toYaml $own.resources | nindent 2 }}
{{ include "berth.containerSecurity" $ }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  {{- if include "berth.isStatic" . }}
  - {name: kubeconfig, mountPath: /etc/kubernetes/scheduler.conf, readOnly: true}
  - {name: files, mountPath: /etc/berth, readOnly: true}
  {{- else }}
  {{- if and $.Values.config (eq (last .) "scheduler") }}
  - {name: config, mountPath: /etc/berth/config, readOnly: true}
  {{- end }}
  {{- if $.Values.redis.external.caSecret }}
  - {name: redis-ca, mountPath: /etc/berth/redis, readOnly: true}
  {{- end }}
  {{- if $.Values.redis.external.clientCertificateSecret }}
  - {name: redis-client, mountPath: /etc/berth/redis-client, readOnly: true}
  {{- end }}
  {{- end }}
  {{- with $own.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* A replica's entry in a list of containers. It takes $ alone. */}}
{{- define "berth.replica" -}}
{{- $this := list . "scheduler" -}}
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
    {{- include "berth.args" $this | nindent 4 }}
  {{- include "berth.container" $this | nindent 2 }}
  # Ready means able to take over, so a standby is ready.
  readinessProbe:
    httpGet: {path: /readyz, port: http}
    periodSeconds: 5
    timeoutSeconds: 5
{{- end }}

{{- define "berth.metricsService" -}}
{{- $ := first . -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  # Only for finding the pods' metrics, which matter most while a pod is not ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "berth.labels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ (get $.Values (last .)).port }}, targetPort: http}
{{- end }}

{{/* A Deployment and its companions, up to the list of containers, which the caller writes. */}}
{{- define "berth.deployment" -}}
{{- $ := first . -}}
{{ include "berth.disruptionBudget" . }}
---
{{ include "berth.metricsService" . }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  replicas: {{ (get $.Values (last .)).replicas }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
  template:
    metadata:
      {{- $annotations := dict }}
      {{- if and $.Values.config (eq (last .) "scheduler") }}
      {{- $annotations = dict "checksum/config" (include "berth.config" $ | sha256sum) }}
      {{- end }}
      {{- include "berth.podMetadata" (list $ $annotations (last .)) | nindent 6 }}
    spec:
      {{- if eq (last .) "scheduler" }}
      serviceAccountName: {{ include "berth.name" $ }}
      {{- end }}
      enableServiceLinks: {{ not $.Values.redis.external.urlSecret }}
      {{- include "berth.podSettings" . | nindent 6 }}
      {{- include "berth.spread" . | nindent 6 }}
      volumes:
        {{- if and $.Values.config (eq (last .) "scheduler") }}
        - {name: config, configMap: {name: {{ include "berth.name" $ }}}}
        {{- end }}
        {{- with $.Values.redis.external.caSecret }}
        - name: redis-ca
          secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
        {{- with $.Values.redis.external.clientCertificateSecret }}
        - {name: redis-client, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with (get $.Values (last .)).extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
