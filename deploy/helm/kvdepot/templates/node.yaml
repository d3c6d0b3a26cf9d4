{{- if eq .Values.mode "node" }}
{{- if .Values.gpu.claimTemplateName }}
{{- fail "gpu.claimTemplateName is for mode sidecar: a node's daemon cannot share its workers' claims" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvdepot.name" . }}
  labels: {{- include "kvdepot.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvdepot.labels" . | nindent 6 }}
  template:
    metadata: {{- include "kvdepot.podMetadata" . | nindent 6 }}
    spec:
      automountServiceAccountToken: false
      {{- include "kvdepot.podPlacement" . | trim | nindent 6 }}
      initContainers:
        # The kubelet makes the folder for root.
        - name: own-socket-folder
          {{- include "kvdepot.image" . | nindent 10 }}
          command: [chown, "10001:10001", /run/kvdepot]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: kvdepot-sockets, mountPath: /run/kvdepot }
      containers:
        - {{- include "kvdepot.container" . | nindent 10 }}
          readinessProbe:
            exec: { command: [kvdepot, health] }
            timeoutSeconds: 6
      volumes:
        - name: kvdepot-sockets
          hostPath: { path: {{ quote .Values.node.socketFolder }}, type: DirectoryOrCreate }
        {{- include "kvdepot.volumes" . | nindent 8 }}
{{- end }}
