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
    "quantization": None,
    "sink_token_length": None,
    "tokenizer": None,
}

OTHER_BACKENDS = {"NIXL", "UCX", "MPI"}

VLLM_NAMES = {
    "block_size": "kv_cache_config.tokens_per_block",
    "enable_prefix_caching": "kv_cache_config.enable_block_reuse",
    "gpu_memory_utilization": "kv_cache_config.free_gpu_memory_fraction",
    "host": "hostname",
    "kv_cache_dtype": "kv_cache_config.dtype",
    "kv_transfer_config": "cache_transceiver_config",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "max_num_seqs": "max_batch_size",
    "swap_space": "kv_cache_config.host_cache_size",
    "tool_call_parser": "tool_parser",
}
