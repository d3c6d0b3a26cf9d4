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
{{- if .Values.diskVolumes }}
{{- $_ := required "diskVolumes needs settings.disk.size" (dig "disk" "size" nil .Values.settings) }}
{{- $folders := list }}
{{- range $number, $_ := .Values.diskVolumes }}
{{- $folders = append $folders (printf "/var/cache/kvdepot/%d/tier" $number) }}
{{- end }}
{{- $_ := set $ours "disk" (dict "path" $folders) }}
{{- end }}
{{- if .Values.helper.command }}
{{- $_ := set $ours "cluster" (dict "helper" "/run/kvdepot-helper/helper.sock") }}
{{- end }}
{{- if .Values.metrics.enabled }}
{{- $_ := required "metrics.enabled needs secretName, with tls.crt, tls.key and tcp.token" .Values.secretName }}
{{- $_ := set $ours "tcp" (dict
      "metrics" (printf "0.0.0.0:%d" (int .Values.metrics.port))
      "certificate" "secrets/tls.crt" "key" "secrets/tls.key" "token_file" "secrets/tcp.token") }}
{{- end }}
{{- toYaml (mustMergeOverwrite $ours .Values.settings) }}
{{- end }}

{{- define "kvdepot.securityContext" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "kvdepot.diskMounts" -}}
{{- range $number, $_ := .Values.diskVolumes }}
- { name: kvdepot-disk-{{ $number }}, mountPath: /var/cache/kvdepot/{{ $number }} }
{{- end }}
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
{{ include "kvdepot.securityContext" . }}
volumeMounts:
  - { name: kvdepot-sockets, mountPath: /run/kvdepot }
  - { name: kvdepot-tmp, mountPath: /tmp }
  - { name: kvdepot-settings, mountPath: /etc/kvdepot/kvdepot.yaml, subPath: kvdepot.yaml }
  {{- if .Values.keepPool }}
  - { name: kvdepot-pool, mountPath: /var/lib/kvdepot }
  {{- end }}
  {{- include "kvdepot.diskMounts" . | nindent 2 }}
  {{- if .Values.helper.command }}
  - { name: kvdepot-helper, mountPath: /run/kvdepot-helper }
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
{{- range $number, $source := .Values.diskVolumes }}
- name: kvdepot-disk-{{ $number }}
  {{- toYaml $source | nindent 2 }}
{{- end }}
{{- if .Values.helper.command }}
- name: kvdepot-helper
  emptyDir: {}
{{- end }}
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
{{- $class := .Values.gpu.runtimeClassName | default "" }}
{{- if eq $class "auto" }}
{{- $class = ternary "" "nvidia" (empty (lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia")) }}
{{- end }}
{{- if and $class (not .Values.gpu.claimTemplateName) }}
runtimeClassName: {{ quote $class }}
{{- end }}
{{- with .Values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}
