# Baton on AWS, with one kind of GPU for each role. Run `ray up deploy/aws.yaml` in the checkout's top folder.
# Instances cost money until `ray down deploy/aws.yaml`. Ray's security group admits only SSH from outside.
cluster_name: baton
max_workers: 8

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

auth_mode: token

head_node_type: head
available_node_types:
  head:
    node_config: &node
      InstanceType: m7i.2xlarge
      # Ubuntu 24.04, for its Python 3.12, with NVIDIA's driver. Look up the id for your region:
      #   aws ssm get-parameter --query Parameter.Value --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: ami-REPLACE
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
    resources: {}
  # Ray starts more of a type, up to its max_workers, when `baton scale` asks for its resource.
  context:
    min_workers: 1
    max_workers: 4
    node_config: {<<: *node, InstanceType: g6e.2xlarge}  # L40S
    resources: {GPU: 1, context: 1}
  generation:
    min_workers: 1
    max_workers: 4
    node_config: {<<: *node, InstanceType: p5.4xlarge}  # H100
    resources: {GPU: 1, generation: 1}

file_mounts:
  ~/baton-checkout: .
rsync_exclude: [.git, .venv, ".*_cache", __pycache__, "*.egg-info", /build, /dist]

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv python3-dev
  - ~/baton-checkout/deploy/node install boto3

head_start_ray_commands:
  - ~/baton-checkout/deploy/node head
  - ~/baton-checkout/deploy/node serve deploy/configs/gpu-cluster.yaml

worker_start_ray_commands:
  - ~/baton-checkout/deploy/node worker
