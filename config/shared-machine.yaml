# One daemon for several teams' workers, which run as other users. kvdepot.yaml explains each setting.

socket: /run/kvdepot/kvdepot.sock

host_pool:
  size: 192GiB

gpu_pool:
  # Take the daemon's share of each GPU before the workers fill it.
  reserve: all

access:
  # Workers' users are in this group. They can attach, but not inspect or purge.
  group: 2000
  # Operators are in this one.
  admin_group: 2001

tenants:
  # Workers of these users get this tenant without naming it.
  chat:
    quota: 128GiB
    users: [1001, 1002]
  # These run in containers whose user ids mean little, so they give a token.
  batch:
    quota: 64GiB
    token_file: batch.token
