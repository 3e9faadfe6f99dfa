# Agents: long histories that come back turn after turn, each time a little longer.
model: Qwen/Qwen3-8B
hostname: 0.0.0.0
device: cuda
max_seq_len: 40960
resources: {GPU: 1}
gen_strip_message_history: true     # generation workers get tokens and the last message, not the whole history
request_log: requests.jsonl         # says for each request why it reused no more

# A turn that adds little is computed where its history already is.
conditional_disagg_config:
  max_local_prefill_length: 256

context_servers:
  num_instances: 2
  kv_cache_config:
    host_cache_size: 64GiB          # for each worker: histories wait here while their tools run
generation_servers:
  num_instances: 2
  max_batch_size: 64
