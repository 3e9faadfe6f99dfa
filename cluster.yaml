# Baton on machines reached by SSH. Fill in the addresses and the user, then run `ray up cluster.yaml` in this folder.
# Each machine needs Linux, rsync, and the same Python, 3.11 or later, with venv. docs/deploying.md has the rest.
cluster_name: baton

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519  # Ray copies it to the head, which sets up the other machines with it.

auth_mode: token

file_mounts:
  ~/baton-checkout: .
rsync_exclude: [.git, .venv, ".*_cache", __pycache__, "*.egg-info", /build, /dist]

setup_commands:
  - ~/baton-checkout/deploy/node install

# The words after `head` and `worker` are the roles that the machine takes.
head_start_ray_commands:
  - ~/baton-checkout/deploy/node head context
  - ~/baton-checkout/deploy/node serve deploy/configs/cluster.yaml

worker_start_ray_commands:
  - ~/baton-checkout/deploy/node worker generation
