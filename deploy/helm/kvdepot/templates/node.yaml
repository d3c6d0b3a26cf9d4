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
      {{- if and .Values.node.gpuLabels (not .Values.nodeSelector) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $label, $value := .Values.node.gpuLabels }}
              - matchExpressions:
                  - key: {{ quote $label }}
                    operator: {{ ternary "Exists" "In" (eq (toString $value) "") }}
                    values: {{ toJson (compact (list (toString $value))) }}
              {{- end }}
      {{- end }}
      initContainers:
        {{- include "kvdepot.helper" . | nindent 8 }}
        # The kubelet makes the folders for root.
        - name: own-socket-folder
          {{- include "kvdepot.image" . | nindent 10 }}
          command:
            - chown
            - "10001:10001"
            - /run/kvdepot
            {{- if .Values.keepPool }}
            - /var/lib/kvdepot
            {{- end }}
            {{- range $number, $_ := .Values.diskVolumes }}
            - /var/cache/kvdepot/{{ $number }}
            {{- end }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: kvdepot-sockets, mountPath: /run/kvdepot }
            {{- if .Values.keepPool }}
            - { name: kvdepot-pool, mountPath: /var/lib/kvdepot }
            {{- end }}
            {{- include "kvdepot.diskMounts" . | nindent 12 }}
      containers:
        - {{- include "kvdepot.container" . | nindent 10 }}
          readinessProbe:
            exec: { command: [kvdepot, health] }
            timeoutSeconds: 6
      volumes:
        - name: kvdepot-sockets
          hostPath: { path: {{ quote .Values.node.socketFolder }}, type: DirectoryOrCreate }
        {{- if .Values.keepPool }}
        - name: kvdepot-pool
          hostPath: { path: {{ quote .Values.node.poolFolder }}, type: DirectoryOrCreate }
        {{- end }}
        {{- include "kvdepot.volumes" . | nindent 8 }}
{{- end }}
