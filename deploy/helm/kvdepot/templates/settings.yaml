{{- if not (has .Values.mode (list "node" "sidecar")) }}
{{- fail "mode must be node or sidecar" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvdepot.name" . }}
  labels: {{- include "kvdepot.labels" . | nindent 4 }}
data:
  kvdepot.yaml: | {{- include "kvdepot.settings" . | nindent 4 }}
