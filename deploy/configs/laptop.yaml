# A small model on the CPU, for this machine alone.
model: HuggingFaceTB/SmolLM2-360M-Instruct
device: cpu
max_seq_len: 4096
kv_cache_config:
  max_tokens: 16384     # 0.6 GiB for each of the two workers

# A short prompt is not worth a hand-off.
conditional_disagg_config:
  max_local_prefill_length: 64
