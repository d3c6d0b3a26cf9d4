# A daemon whose cache outlasts restarts, and is shared with other machines. kvdepot.yaml explains each
# setting.

host_pool:
  size: 64GiB

disk:
  path: /var/cache/kvdepot
  size: 2TiB
  # One drive write a day, of a 3.84 TB drive.
  daily_writes: 3.84TB

cluster:
  # Any few nodes; the daemon learns of the rest.
  addresses: [valkey-0.example:6379, valkey-1.example:6379]
  password_file: cluster.password
  expiry: 6h
