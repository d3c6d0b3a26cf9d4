{{- if eq .Values.mode "sidecar" }}
{{- $_ := required "mode sidecar needs worker.container; see examples/vllm-sidecar.yaml" .Values.worker.container.image }}
{{- $worker := merge (deepCopy .Values.worker.container) (dict "name" "worker" "resources" dict) }}
{{- $_ := set $worker "volumeMounts" (append ($worker.volumeMounts | default list) (dict "name" "kvdepot-sockets" "mountPath" "/run/kvdepot")) }}
{{- if .Values.gpu.claimTemplateName }}
{{- $_ := set $worker.resources "claims" (list (dict "name" "gpus")) }}
{{- $_ := unset ($worker.resources.limits | default dict) "nvidia.com/gpu" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kvdepot.name" . }}
  labels: {{- include "kvdepot.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.worker.replicas }}
  selector:
    matchLabels: {{- include "kvdepot.labels" . | nindent 6 }}
  template:
    metadata: {{- include "kvdepot.podMetadata" . | nindent 6 }}
    spec:
      # CUDA IPC needs PIDs that differ. It needs neither hostIPC nor a shared /dev/shm.
      shareProcessNamespace: true
      securityContext:
        supplementalGroups: [10001]
        {{- if .Values.diskVolumes }}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        {{- end }}
      {{- include "kvdepot.podPlacement" . | trim | nindent 6 }}
      {{- with .Values.gpu.claimTemplateName }}
      resourceClaims:
        - { name: gpus, resourceClaimTemplateName: {{ quote . }} }
      {{- end }}
      initContainers:
        {{- include "kvdepot.helper" . | nindent 8 }}
        # A native sidecar: it starts before the worker and stops after it. It has no readiness probe,
        # since the worker can serve without it.
        - {{- include "kvdepot.container" . | nindent 10 }}
          restartPolicy: Always
      containers:
        - {{- toYaml $worker | nindent 10 }}
      volumes:
        - name: kvdepot-sockets
          emptyDir: {}
        {{- if .Values.keepPool }}
        - name: kvdepot-pool
          emptyDir: { medium: Memory }
        {{- end }}
        {{- include "kvdepot.volumes" . | nindent 8 }}
        {{- with .Values.worker.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
