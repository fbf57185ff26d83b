{{/* Short enough for a StatefulSet's revision label after "-redis" is added. */}}
{{- define "berth.name" -}}
{{- ternary .Release.Name (printf "%s-berth" .Release.Name) (contains "berth" .Release.Name) | trunc 46 | trimSuffix "-" }}
{{- end }}

{{/* For objects outside the release's namespace, where two releases of one name could meet. */}}
{{- define "berth.globalName" -}}
{{ .Release.Namespace }}:{{ include "berth.name" . }}
{{- end }}

{{- define "berth.releaseLabels" -}}
app.kubernetes.io/name: berth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* This and the other templates that take a list take (list $ COMPONENT). */}}
{{- define "berth.labels" -}}
{{ include "berth.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The scheduler's objects bear the bare name, the others' a suffix. */}}
{{- define "berth.metadata" -}}
name: {{ include "berth.name" (first .) }}{{ if ne (last .) "scheduler" }}-{{ last . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "berth.labels" . | nindent 2 }}
{{- end }}

{{/* Every spec.schedulerName that Berth answers to, as a JSON array. */}}
{{- define "berth.profiles" -}}
{{- $names := list .Values.schedulerName }}
{{- range .Values.config.profiles }}
{{- $names = append $names (.schedulerName | default $.Values.schedulerName) }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{/*
A pod's labels and annotations: (list $ OWN_ANNOTATIONS COMPONENT). The chart's own win, since its
selectors depend on them.
*/}}
{{- define "berth.podMetadata" -}}
{{- $ := first . -}}
labels:
  {{- merge (include "berth.labels" . | fromYaml) ($.Values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with merge (index . 1) ($.Values.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/*
No pod has an emptyDir, which would stop `kubectl drain` and cluster-autoscaler. Every pod has this
folder, in memory, for as long as its sandbox and so its address last.
*/}}
{{- define "berth.scratch" -}}
/dev/shm
{{- end }}

{{/*
The installer's affinity, and for Redis a rule against sharing a node. Spreading is not enough: it
lets a drained member join another, and that node's loss then takes the majority.
*/}}
{{- define "berth.affinity" -}}
{{- $placement := (first .).Values.placement }}
{{- $affinity := deepCopy ($placement.affinity | default dict) }}
{{- if and (eq (last .) "redis") (eq $placement.whenUnsatisfiable "DoNotSchedule") }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $own := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "berth.labels" . | fromYaml)) }}
{{- $anti := $affinity.podAntiAffinity | default dict }}
{{- $_ := set $affinity "podAntiAffinity" (set $anti $required (append (get $anti $required | default list) $own)) }}
{{- end }}
{{- toYaml $affinity }}
{{- end }}

{{- define "berth.podSettings" -}}
{{- $ := first . }}
{{- $affinity := include "berth.affinity" . | fromYaml }}
{{- with $.Values.placement }}
{{- if and (has .schedulerName (include "berth.profiles" $ | fromJsonArray)) (not ($.Values.staticPod).enabled) }}
{{- fail (printf "Berth answers to %q, so it would have to place its own pods: set placement.schedulerName to another scheduler, or staticPod.enabled" .schedulerName) }}
{{- end -}}
schedulerName: {{ .schedulerName | quote }}
priorityClassName: {{ .priorityClassName | quote }}
{{- with .nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
automountServiceAccountToken: {{ eq (last .) "scheduler" }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Tainted nodes are left out of the skew, or a cordoned one would hold the minimum at zero. */}}
{{- define "berth.spread" -}}
topologySpreadConstraints:
  {{- range $key, $action := dict "kubernetes.io/hostname" (first .).Values.placement.whenUnsatisfiable "topology.kubernetes.io/zone" "ScheduleAnyway" }}
  - topologyKey: {{ $key }}
    maxSkew: 1
    whenUnsatisfiable: {{ $action }}
    nodeTaintsPolicy: Honor
    {{- if ne (last $) "redis" }}
    matchLabelKeys: [pod-template-hash]
    {{- end }}
    labelSelector:
      matchLabels:
        {{- include "berth.labels" $ | nindent 8 }}
  {{- end }}
{{- end }}

{{- define "berth.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "berth.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "berth.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "berth.labels" . | nindent 6 }}
{{- end }}

{{- define "berth.podIdentity" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
{{- end }}

{{- define "berth.redisMembers" -}}
{{ .Values.redis.members | default 3 }}
{{- end }}

{{- define "berth.redisPassword" -}}
valueFrom:
  secretKeyRef:
    name: {{ .Values.redis.passwordSecret | default (printf "%s-redis" (include "berth.name" .)) | quote }}
    key: password
{{- end }}

{{/*
Members are addressed by the variables that the kubelet sets for their Services, not by DNS: the
cluster's DNS pods may be waiting for Berth. Gives the variables' prefixes as a JSON array.
*/}}
{{- define "berth.redisServices" -}}
{{- $prefixes := list }}
{{- range until (include "berth.redisMembers" . | int) }}
{{- $prefixes = append $prefixes (printf "%s-redis-%d-service" (include "berth.name" $) . | upper | replace "-" "_") }}
{{- end }}
{{- toJson $prefixes }}
{{- end }}

{{/* Narrows the job selectors of a rule file or dashboard to this release: (list $ PATH). */}}
{{- define "berth.scopedFile" -}}
{{- $ := first . }}
{{- $quote := ternary `\"` `"` (hasSuffix ".json" (last .)) }}
{{- $scoped := printf "namespace=%s%s%s,job=%s%s" $quote $.Release.Namespace $quote $quote (include "berth.name" $) }}
{{- $redis := printf `namespace="%s",created_by_name="%s-redis"` $.Release.Namespace (include "berth.name" $) }}
{{- $.Files.Get (last .) | replace (printf "job=%sberth" $quote) $scoped | replace `created_by_name="berth-redis"` $redis }}
{{- end }}
