# A GPU for each worker, on nodes that may still have to be started. deploy/aws.yaml and deploy/kuberay.yaml serve it.
model: Qwen/Qwen3-8B
hostname: 0.0.0.0
port: 8000
device: cuda            # a broken driver is an error, and not a slow server
max_seq_len: 32768
placement_wait_s: 1800  # a new node boots, and installs Baton or pulls its image

context_servers:
  num_instances: 1
  resources: {GPU: 1, context: 1}
generation_servers:
  num_instances: 1
  resources: {GPU: 1, generation: 1}
