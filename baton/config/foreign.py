"""Keys from the configs of TensorRT-LLM and vLLM that are not Baton's own."""

# They tune only TensorRT-LLM's own engine. By the mapping that holds them; "" is the top level or a server section.
NO_EFFECT = {
    "": {
        "allreduce_strategy",
        "attention_dp_config",
        "attn_backend",
        "backend",
        "batch_wait_max_tokens_ratio",
        "batch_wait_timeout_iters",
        "batch_wait_timeout_ms",
        "cuda_graph_config",
        "disable_overlap_scheduler",
        "enable_autotuner",
        "enable_chunked_prefill",
        "enable_iter_perf_stats",
        "enable_iter_req_stats",
        "guided_decoding_backend",
        "max_beam_width",
        "moe_config",
        "num_postprocess_workers",
        "perf_metrics_max_requests",
        "print_iter_log",
        "return_perf_metrics",
        "sampler_type",
        "stream_interval",
        "torch_compile_config",
        "trust_remote_code",
    },
    "kv_cache_config": {
        "copy_on_partial_reuse",
        "enable_partial_reuse",
        "event_buffer_max_size",
        "onboard_blocks",
        "secondary_offload_min_priority",
        "use_uvm",
    },
    "cache_transceiver_config": {
        "kv_transfer_sender_future_timeout_ms",
        "kv_transfer_timeout_ms",
        "max_num_tokens",
        "max_tokens_in_buffer",
        "transceiver_runtime",
    },
    "scheduler_config": {"context_chunking_policy", "dynamic_batch_config"},
    "speculative_config": {"is_keep_all", "is_public_pool", "is_use_oldest", "max_matching_ngram_size"},
    "router": {"max_batch_size", "tokens_per_block", "use_tokens"},
}

# They would change results or topology, so only the value that changes nothing is accepted.
ONLY_VALUE = {
    "context_parallel_size": 1,
    "enable_attention_dp": False,
    "enable_cache_transceiver": True,
    "enable_lora": False,
    "lora_config": None,
    "max_attention_window": None,
    "moe_expert_parallel_size": 1,
    "moe_tensor_parallel_size": 1,
    "pipeline_parallel_size": 1,
    "quant_config": None,
    "sink_token_length": None,
    "tokenizer": None,
}

OTHER_BACKENDS = {"NIXL", "UCX", "MPI"}

VLLM_NAMES = {
    "api_server_count": "num_orchestrators",
    "block_size": "kv_cache_config.tokens_per_block",
    "data_parallel_size": "generation_servers.num_instances",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
    "host": "hostname",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_cache_memory_bytes": "kv_cache_config.max_tokens",
    "kv_offloading_size": "kv_cache_config.host_cache_size",
    "kv_transfer_config": "cache_transceiver_config",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "max_num_seqs": "max_batch_size",
    "model_tag": "model",
    "no_enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "num_gpu_blocks_override": "kv_cache_config.max_tokens",
    "num_speculative_tokens": "speculative_config.max_draft_len",
    "speculative_model_dir": "speculative_config.speculative_model",
    "swap_space": "kv_cache_config.host_cache_size",
    "tool_call_parser": "tool_parser",
}

# vLLM's options for which Baton has no key.
VLLM_ADVICE = {
    "api_key": "the key goes in the environment, as BATON_API_KEY",
    "disable_log_requests": "no log holds a prompt",
    "disable_log_stats": "figures go to /metrics and to no log",
    "distributed_executor_backend": "`baton serve` always places its workers with Ray",
    "download_dir": "HF_HOME in the environment says where models are kept",
    "enable_auto_tool_choice": "tool calls are always on",
    "enforce_eager": "each worker decides where it uses graphs",
    "hf_token": "the token goes in the environment, as HF_TOKEN",
    "scheduling_policy": "a request's `priority` always counts",
    "seed": "each request has its own `seed`",
}
