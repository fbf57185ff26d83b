{{- define "berth.redisContainer" -}}
{{- $ := first . }}
{{- $members := list }}
{{- range include "berth.redisServices" $ | fromJsonArray }}
{{- $members = append $members (printf "$(%s_HOST):$(%s_PORT_REDIS):$(%s_PORT_SENTINEL)" . . .) }}
{{- end -}}
name: {{ last . }}
image: {{ quote $.Values.redis.image }}
command: [sh, /etc/berth/redis.sh, {{ last . }}]
# Its configuration files hold the password and the pod's address, and must outlive neither.
workingDir: {{ include "berth.scratch" $ }}
env:
  {{- include "berth.podIdentity" $ | nindent 2 }}
  - name: REDISCLI_AUTH
    {{- include "berth.redisPassword" $ | nindent 4 }}
  - name: MEMBERS
    value: {{ join " " $members }}
  - {name: MAX_MEMORY, value: {{ quote $.Values.redis.maxMemory }}}
  - {name: DOWN_AFTER_MS, value: {{ quote $.Values.redis.downAfterMilliseconds }}}
# Outlasts the minute for which a restarted master may hold back.
livenessProbe:
  exec: {command: [sh, /etc/berth/redis.sh, {{ last . }}-alive]}
  initialDelaySeconds: 90
  timeoutSeconds: 5
{{ include "berth.containerSecurity" $ }}
volumeMounts:
  - {name: script, mountPath: /etc/berth, readOnly: true}
{{- end }}

{{- if not .Values.redis.external.urlSecret }}
{{- $this := list . "redis" }}
{{- $name := printf "%s-redis" (include "berth.name" .) }}
{{- if not .Values.redis.passwordSecret }}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "berth.metadata" $this | nindent 2 }}
data:
  password: {{ dig "data" "password" (randAlphaNum 32 | b64enc) $existing | quote }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "berth.metadata" $this | nindent 2 }}
data:
  redis.sh: |
    {{- .Files.Get "files/redis.sh" | trim | nindent 4 }}
{{- range until (include "berth.redisMembers" . | int) }}
---
# An address that outlives the pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ . }}
  namespace: {{ quote $.Release.Namespace }}
  labels:
    {{- include "berth.labels" $this | nindent 4 }}
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $name }}-{{ . }}
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
{{- end }}
---
{{ include "berth.disruptionBudget" $this }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "berth.metadata" $this | nindent 2 }}
spec:
  replicas: {{ include "berth.redisMembers" . }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  minReadySeconds: 15
  selector:
    matchLabels:
      {{- include "berth.labels" $this | nindent 6 }}
  template:
    metadata:
      {{- $annotations := dict "checksum/script" (.Files.Get "files/redis.sh" | sha256sum) }}
      {{- include "berth.podMetadata" (list . $annotations "redis") | nindent 6 }}
    spec:
      enableServiceLinks: true
      # BusyBox's timeout leaves an orphan at every probe. The pause container reaps; Redis does not.
      shareProcessNamespace: true
      {{- include "berth.podSettings" $this | nindent 6 }}
      {{- include "berth.spread" $this | nindent 6 }}
      volumes:
        - {name: script, configMap: {name: {{ $name }}}}
      containers:
        - {{ include "berth.redisContainer" (list . "server") | indent 10 | trim }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, /etc/berth/redis.sh, server-ready]}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sh, /etc/berth/redis.sh, hand-over]}
          resources:
            {{- toYaml .Values.redis.resources | nindent 12 }}
        - {{ include "berth.redisContainer" (list . "sentinel") | indent 10 | trim }}
          ports:
            - {name: sentinel, containerPort: 26379}
          readinessProbe:
            exec: {command: [sh, /etc/berth/redis.sh, sentinel-alive]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.redis.sentinelResources | nindent 12 }}
{{- end }}
