{{- $this := list . "worker" -}}
{{ include "berth.deployment" $this }}
      containers:
        - name: worker
          args:
            - worker
            {{- include "berth.args" $this | nindent 12 }}
          {{- include "berth.container" $this | nindent 10 }}
