# A daemon that Prometheus and a cache-aware router reach from other machines. kvdepot.yaml explains
# each setting.

host_pool:
  size: 64GiB

tcp:
  metrics: 0.0.0.0:7471
  admin: 0.0.0.0:7470
  certificate: tls.crt
  key: tls.key
  # This token only reads.
  token_file: tcp.token

access:
  # This one also purges, drains and so on.
  admin_token_file: admin.token

log:
  format: json
