{{/* A native sidecar, so that it stops only after the daemon has written its pool to the tier. */}}
{{- define "kvdepot.helperDefaults" -}}
name: kvdepot-helper
image: {{ printf "%s:%s" .Values.helper.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
restartPolicy: Always
command: {{ toJson .Values.helper.command }}
args: [--socket, /run/kvdepot-helper/helper.sock]
env:
  - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
{{ include "kvdepot.securityContext" . }}
volumeMounts:
  - { name: kvdepot-helper, mountPath: /run/kvdepot-helper }
  - { name: kvdepot-tmp, mountPath: /tmp }
{{- end }}

{{/* An item of initContainers, if there is a helper. The user's lists add to ours. */}}
{{- define "kvdepot.helper" -}}
{{- if .Values.helper.command }}
{{- $ours := fromYaml (include "kvdepot.helperDefaults" .) }}
{{- $container := mustMergeOverwrite (deepCopy $ours) .Values.helper.container }}
{{- range list "env" "volumeMounts" }}
{{- $_ := set $container . (concat (get $ours .) (get $.Values.helper.container . | default list)) }}
{{- end }}
{{- toYaml (list $container) }}
{{- end }}
{{- end }}
