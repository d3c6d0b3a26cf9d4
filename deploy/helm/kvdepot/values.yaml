# node: one daemon on each node, shared by the workers' pods there, which it outlives.
# sidecar: a Deployment of `worker`, with a daemon in each pod.
mode: node

image:
  # Built from deploy/Dockerfile.
  repository: kvdepot
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's settings file; config/kvdepot.yaml explains each. The chart sets the socket, its group,
# and with `metrics` the TCP settings.
settings:
  host_pool:
    size: 64GiB
  log:
    format: json

# Keeps the cache in memory while the daemon restarts: in node.poolFolder, which also outlasts a
# rollout, or for a sidecar in a volume of the pod.
keepPool: true

# A volume for each drive of the disk tier. Set settings.disk.size too, which is for each.
diskVolumes: []
#  - hostPath: { path: /mnt/nvme0/kvdepot, type: DirectoryOrCreate }
#  - emptyDir: {}

# A Secret whose keys appear in /etc/kvdepot/secrets, for the settings that name files.
secretName: ""

resources:
  requests:
    cpu: "2"
  limits:
    # The pool, a 64th of it for the index, and 1Gi. The daemon refuses a pool that does not fit.
    memory: 66Gi

# A helper that makes Mooncake Store or S3 the cluster tier. examples/ has one of each.
helper:
  # Without --socket. $(POD_IP) stands for the pod's address.
  command: []
  image:
    # Built from deploy/Dockerfile.helpers. It has the daemon's tag.
    repository: kvdepot-helpers
  # More fields of its container, such as resources and envFrom.
  container: {}

# For the helper's cloud credentials.
serviceAccountName: ""

gpu:
  # The daemon must see its workers' GPUs without being given any of its own. By default it asks the
  # NVIDIA runtime for all of the node's, and uses only those on which a worker attaches.
  # `auto` is nvidia if the cluster has such a RuntimeClass, and else none, as on EKS. `helm template`
  # cannot ask the cluster, so with it, name the class if NVIDIA's is not the default runtime.
  runtimeClassName: auto
  # For a sidecar, a ResourceClaimTemplate instead: both containers then get exactly the pod's GPUs.
  claimTemplateName: ""

metrics:
  # Needs tls.crt, tls.key, ca.crt and tcp.token in the Secret: no port is opened without them.
  enabled: false
  port: 7471
  # For the Prometheus Operator.
  podMonitor:
    enabled: false
    serverName: kvdepot # A name in the certificate.

node:
  # Workers' pods mount this folder, and add 10001 to their supplementalGroups. The daemon has PID 1,
  # so a process with GPU memory must not: shareProcessNamespace in its pod sees to that.
  socketFolder: /run/kvdepot
  # On tmpfs or hugetlbfs, with room for the pool; /dev/shm usually has half of the node's memory.
  # Uninstalling the chart leaves it there, so delete it then to get the memory back.
  poolFolder: /dev/shm/kvdepot
  # The daemon runs on the nodes that have any of these labels, unless nodeSelector is set. A value
  # of "" stands for any.
  gpuLabels:
    nvidia.com/gpu.present: "true"
    feature.node.kubernetes.io/pci-10de.present: "true"
    cloud.google.com/gke-accelerator: ""
    k8s.amazonaws.com/accelerator: ""
    eks.amazonaws.com/instance-gpu-manufacturer: nvidia
    karpenter.k8s.aws/instance-gpu-manufacturer: nvidia
    kubernetes.azure.com/accelerator: nvidia

worker:
  replicas: 1
  # For a sidecar: the worker's container. The chart adds the socket's folder, /run/kvdepot.
  # examples/vllm-sidecar.yaml has one.
  container: {}
  volumes: []

nodeSelector: {}
tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
