{{- if and .Values.metrics.enabled .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvdepot.name" . }}
  labels: {{- include "kvdepot.labels" . | nindent 4 }}
spec:
  # Gives job="kvdepot", which the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "kvdepot.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: kvdepot-metrics
      scheme: https
      authorization:
        credentials: { name: {{ quote .Values.secretName }}, key: tcp.token }
      tlsConfig:
        serverName: {{ quote .Values.metrics.podMonitor.serverName }}
        ca:
          secret: { name: {{ quote .Values.secretName }}, key: ca.crt }
{{- end }}
