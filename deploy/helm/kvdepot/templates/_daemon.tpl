{{- define "kvdepot.name" -}}
{{ ternary .Release.Name (printf "%s-kvdepot" .Release.Name) (contains "kvdepot" .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "kvdepot.labels" -}}
app.kubernetes.io/name: kvdepot
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvdepot.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "kvdepot.settings" -}}
{{- $ours := dict "access" (dict "group" 10001) }}
{{- if .Values.keepPool }}
{{- $_ := set $ours "host_pool" (dict "path" "/var/lib/kvdepot/pool") }}
{{- end }}
{{- if .Values.metrics.enabled }}
{{- $_ := required "metrics.enabled needs secretName, with tls.crt, tls.key and tcp.token" .Values.secretName }}
{{- $_ := set $ours "tcp" (dict
      "metrics" (printf "0.0.0.0:%d" (int .Values.metrics.port))
      "certificate" "secrets/tls.crt" "key" "secrets/tls.key" "token_file" "secrets/tcp.token") }}
{{- end }}
{{- toYaml (mustMergeOverwrite $ours .Values.settings) }}
{{- end }}

{{/* The daemon's container, but for its readiness probe. */}}
{{- define "kvdepot.container" -}}
name: kvdepot
{{ include "kvdepot.image" . }}
args: [--config, /etc/kvdepot/kvdepot.yaml]
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.claimTemplateName }}
{{- $_ := set $resources "claims" (list (dict "name" "gpus")) }}
{{- else }}
env:
  - { name: NVIDIA_VISIBLE_DEVICES, value: all }
{{- end }}
resources: {{- toYaml $resources | nindent 2 }}
{{- if .Values.metrics.enabled }}
ports:
  - { name: kvdepot-metrics, containerPort: {{ int .Values.metrics.port }} }
{{- end }}
startupProbe:
  exec: { command: [kvdepot, health] }
  periodSeconds: 2
  timeoutSeconds: 6
  failureThreshold: 150
livenessProbe:
  exec: { command: [kvdepot, health, --live] }
  periodSeconds: 20
  timeoutSeconds: 6
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
volumeMounts:
  - { name: kvdepot-sockets, mountPath: /run/kvdepot }
  - { name: kvdepot-tmp, mountPath: /tmp }
  - { name: kvdepot-settings, mountPath: /etc/kvdepot/kvdepot.yaml, subPath: kvdepot.yaml }
  {{- if .Values.keepPool }}
  - { name: kvdepot-pool, mountPath: /var/lib/kvdepot }
  {{- end }}
  {{- if .Values.secretName }}
  - { name: kvdepot-secrets, mountPath: /etc/kvdepot/secrets, readOnly: true }
  {{- end }}
{{- end }}

{{/* The daemon's volumes, but for the folders of the socket and the pool. */}}
{{- define "kvdepot.volumes" -}}
- name: kvdepot-tmp
  emptyDir: {}
- name: kvdepot-settings
  configMap: { name: {{ include "kvdepot.name" . }} }
{{- with .Values.secretName }}
- name: kvdepot-secrets
  secret: { secretName: {{ quote . }} }
{{- end }}
{{- end }}

{{- define "kvdepot.podMetadata" -}}
labels: {{- include "kvdepot.labels" . | nindent 2 }}
annotations:
  # Most settings take effect only at a start.
  checksum/settings: {{ include "kvdepot.settings" . | sha256sum | quote }}
{{- end }}

{{- define "kvdepot.podPlacement" -}}
{{- if and .Values.gpu.runtimeClassName (not .Values.gpu.claimTemplateName) }}
runtimeClassName: {{ .Values.gpu.runtimeClassName | quote }}
{{- end }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}
