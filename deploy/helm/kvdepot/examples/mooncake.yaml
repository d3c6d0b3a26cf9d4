# The cluster tier on Mooncake Store, over TCP. Each node gives it 256 GiB. For RDMA, add
# --protocol=rdma, and give the container your device plugin's resource.
helper:
  command:
    - kvdepot-mooncake
    - --master=mooncake-master:50051
    - --host=$(POD_IP)
    - --segment-size=256GiB
  container:
    resources:
      limits: { memory: 258Gi }
