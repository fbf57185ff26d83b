{{- define "berth.flowSchema" -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ .root.Release.Namespace }}-{{ include "berth.name" .root }}-{{ .level }}
  labels:
    {{- include "berth.labels" (list .root "scheduler") | nindent 4 }}
spec:
  priorityLevelConfiguration: {name: {{ .level }}}
  matchingPrecedence: {{ .precedence }}
  # Binds that a webhook holds up in one namespace must not queue before another's.
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: {{ include "berth.name" .root }}
            namespace: {{ quote .root.Release.Namespace }}
        {{- if (.root.Values.staticPod).enabled }}
        - {kind: User, user: {name: "system:kube-scheduler"}}
        {{- end }}
{{- end }}
{{- if .Values.flowSchema.enabled -}}
# Every batch waits for one write to the Lease, which must not queue behind Berth's own binds.
{{ include "berth.flowSchema" (dict "root" . "level" "leader-election" "precedence" 200) }}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: ["*"]
          namespaces: [{{ quote .Values.leaseNamespace }}]
---
{{ include "berth.flowSchema" (dict "root" . "level" "workload-high" "precedence" 800) }}
      resourceRules:
        - apiGroups: ["*"]
          resources: ["*"]
          verbs: ["*"]
          namespaces: ["*"]
          clusterScope: true
{{- end }}
