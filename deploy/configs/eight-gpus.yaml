# One node with eight GPUs, and a worker on each.
model: Qwen/Qwen3-8B
hostname: 0.0.0.0
device: cuda            # a broken driver is an error, and not a slow server
num_orchestrators: 4    # one process cannot turn eight GPUs' tokens into text
max_seq_len: 32768
resources: {GPU: 1}

context_servers:
  num_instances: 3
  max_num_tokens: 16384
generation_servers:
  num_instances: 5
  max_batch_size: 256

# With every GPU taken, the autoscaler holds the targets by switching workers' roles.
autoscaling:
  max_workers: 8
  time_to_first_token_s: 1.0
  inter_token_latency_s: 0.03
