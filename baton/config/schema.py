"""Every config key, with its type, default and meaning. `make docs` writes the reference from this."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ByteSize, ConfigDict, Field, model_validator

from baton.config.spelling import Addresses, Amount, Count, Duration, Names, Number, Positive, any_case, listed

RoleName = Literal["context", "generation"]
ROLES: tuple[RoleName, ...] = get_args(RoleName)
MAX_INSTANCES = 4096

Device = Literal["auto", "cuda", "cpu", "simulated"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
LoadFormat = Literal["auto", "dummy"]
ScheduleStyle = Literal["context_first", "generation_first"]
RouterType = Literal["kv_cache_aware", "round_robin", "load_balancing", "conversation"]
CapacityPolicy = Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"]
Backend = Literal["DEFAULT", "TCP"]
DecodingType = Literal["NGram", "DraftTarget"]
KvDtype = Literal["auto", "float32", "bfloat16", "float16", "fp8"]
Quantization = Literal["int8", "fp8"]
ToolParser = Literal["auto", "hermes", "llama3", "mistral"]
ReasoningParser = Literal["auto", "think", "none"]

DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class RouterConfig(Section):
    type: Annotated[RouterType, any_case(RouterType)] = "kv_cache_aware"
    """See [routing](cache.md#routing)."""


class KvCacheConfig(Section):
    tokens_per_block: Annotated[Positive, Field(le=1024)] = 16
    """Must be equal in both sections."""
    max_tokens: Positive | None = None
    """The pool's size. Without it, a CPU pool holds 65,536 tokens, within a quarter of memory."""
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, le=1), Number] = 0.9
    """Without `max_tokens`, sizes a GPU's pool from what is left of the worker's share."""
    host_cache_size: Annotated[ByteSize, Field(ge=0), Number] = ByteSize(0)
    """The [host tier](cache.md#tiers), in bytes or as `8GiB`."""
    enable_block_reuse: bool = True
    """Whether a prompt reuses the blocks of earlier ones."""
    dtype: Annotated[KvDtype, any_case(KvDtype, fp8_e4m3="fp8", **DTYPE_ALIASES)] = "auto"
    """`auto` follows the top-level `dtype`. Must be equal in both sections."""

    @model_validator(mode="after")
    def _holds_a_block(self) -> Self:
        if self.max_tokens is not None and self.max_tokens < self.tokens_per_block:
            raise ValueError(f"max_tokens ({self.max_tokens}) is less than one block of {self.tokens_per_block}")
        return self


class SchedulerConfig(Section):
    capacity_scheduler_policy: Annotated[CapacityPolicy, any_case(CapacityPolicy)] = "MAX_UTILIZATION"
    """The first preempts when the pool is full. The second admits only what fits with its `max_tokens`."""


class TransceiverConfig(Section):
    backend: Annotated[Backend, any_case(Backend)] = "DEFAULT"
    """`TCP` forces the path between hosts. `NIXL`, `UCX` and `MPI` mean `DEFAULT`."""


class SpeculativeConfig(Section):
    decoding_type: Annotated[DecodingType, any_case(DecodingType)] = "NGram"
    """Drafts come from grammars and from repeated text. `DraftTarget` adds `speculative_model`."""
    speculative_model: str | None = None
    """A small model with the same tokenizer, as a hub name or a folder. CPU only."""
    max_draft_len: Count = 5
    """The most [draft tokens](architecture.md#the-engine) in a step; 0 turns them off."""

    @model_validator(mode="after")
    def _has_a_model_if_it_needs_one(self) -> Self:
        if (self.decoding_type == "DraftTarget") != bool(self.speculative_model):
            raise ValueError("decoding_type DraftTarget and speculative_model go together; set both or neither")
        return self


class ServerConfig(Section):
    num_instances: Annotated[Count, Field(le=MAX_INSTANCES)] = 1
    """As many as `urls`, if those are given. 0 context workers turns disaggregation off."""
    urls: Addresses = []
    """`host:port` of each worker; optional under `baton serve`."""
    resources: dict[str, Amount] = {}
    """The [Ray resources](deploying.md#placement) that each worker takes, such as `{GPU: 1, context: 1}`."""
    router: RouterConfig = RouterConfig()
    tensor_parallel_size: Positive = 1
    """How many [ranks](models.md#tensor-parallelism) each worker has."""
    max_batch_size: Positive = 256
    """Sequences running at once."""
    max_num_tokens: Positive = 8192
    """Per step. On CPU a step is at most 144 tokens a core, or `max_batch_size` if that is more."""
    max_seq_len: Annotated[Positive, Field(ge=2)] | None = None
    """Prompt and answer together. The model's own limit applies in any case."""
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    cache_transceiver_config: TransceiverConfig = TransceiverConfig()

    @model_validator(mode="before")
    @classmethod
    def _one_instance_for_each_url(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(urls := listed(keys.get("urls")), list) and urls:
            return {"num_instances": len(urls)} | keys
        return keys

    @model_validator(mode="after")
    def _can_be_placed(self) -> Self:
        if self.urls and len(self.urls) != self.num_instances:
            raise ValueError(f"num_instances is {self.num_instances}, but urls lists {len(self.urls)}")
        gpus, ranks = self.resources.get("GPU", 0), self.tensor_parallel_size
        if gpus > ranks or (ranks > 1 and 0 < gpus < ranks):
            raise ValueError(f"resources.GPU is {gpus:g}; a worker uses {ranks}")
        return self


class GenerationServerConfig(ServerConfig):
    num_instances: Annotated[Positive, Field(le=MAX_INSTANCES)] = 1
    speculative_config: SpeculativeConfig = SpeculativeConfig()


class ConditionalDisaggConfig(Section):
    max_local_prefill_length: Count = 0
    """With at most this many uncached tokens, a prompt is computed where it will decode."""


class SimulationConfig(Section):
    speedup: Amount = 1.0
    """How much faster than its timing a simulated worker runs; 0 is no waiting at all."""
    memory_bytes: Annotated[ByteSize, Field(gt=0), Number] = ByteSize(78 << 30)
    """Of the GPU that `device: simulated` and `baton plan` assume. These four are an H100's."""
    memory_bytes_per_s: Duration = 3e12
    """How fast it reads its memory."""
    flops: Duration = 798e12
    """How fast it multiplies."""
    transfer_bytes_per_s: Duration = 50e9
    """Between workers, as on a 400 Gb/s link."""


class AutoscalingConfig(Section):
    max_workers: Annotated[Positive, Field(le=MAX_INSTANCES)]
    """Of both roles together. Setting it turns the [autoscaler](changing.md#the-autoscaler) on."""
    min_context_workers: Positive = 1
    """It never goes below this."""
    min_generation_workers: Positive = 1
    """It never goes below this."""
    time_to_first_token_s: Duration = 1.0
    """The target for the 90th percentile, which context workers hold."""
    inter_token_latency_s: Duration = 0.05
    """The target for the 90th percentile, which generation workers hold."""
    interval_s: Duration = 10.0
    """How often it looks."""


class Config(Section):
    model: str | None = None
    """A hub name or a folder."""
    revision: str = "main"
    """A branch, tag or commit on the hub."""
    served_model_name: Names = []
    """One name or a list. Without it, `model` as written."""
    chat_template: str | None = None
    """A Jinja file, in place of the model's template."""
    tool_parser: Annotated[ToolParser, any_case(ToolParser, qwen3="hermes", llama3_json="llama3")] = "auto"
    """The format of [tool calls](api.md#tools-and-reasoning)."""
    reasoning_parser: Annotated[ReasoningParser, any_case(ReasoningParser, qwen3="think", deepseek_r1="think")] = "auto"
    """How reasoning is told from the answer."""
    hostname: Annotated[str, Field(min_length=1)] = "localhost"
    """Where HTTP listens. Beyond loopback, [keys](running.md#keys) are needed."""
    port: Annotated[Count, Field(le=65535)] = 8000
    """0 picks a free one."""
    ssl_certfile: str | None = None
    """A PEM certificate chain. With it, the port speaks [TLS](running.md#tls) only."""
    ssl_keyfile: str | None = None
    """Its private key, unless that is in the same file."""
    device: Annotated[Device, any_case(Device)] = "auto"
    """With `cuda`, a missing GPU or broken driver is an error. `simulated` [runs no model](sizing.md)."""
    dtype: Annotated[Dtype, any_case(Dtype, **DTYPE_ALIASES)] = "auto"
    """`auto` is the checkpoint's. On CPU it is the type of the weights and KV; sums are float32."""
    quantization: Annotated[Quantization | None, any_case(Quantization)] = None
    """Rounds the weights to [8 bits](models.md#smaller-numbers) as they load."""
    load_format: Annotated[LoadFormat, any_case(LoadFormat)] = "auto"
    """`dummy` makes seeded random weights from `config.json` alone."""
    gen_strip_message_history: bool = False
    """See [history](cache.md#message-history). Not allowed in a section."""
    gather_generation_logits: bool = False
    """Lets requests set `return_generation_logits`, which is otherwise refused."""
    allowed_media_domains: Names = []
    """Hosts from which picture URLs are fetched. With none, pictures come only as `data:` URLs."""
    schedule_style: Annotated[ScheduleStyle, any_case(ScheduleStyle)] = "context_first"
    """See [routing](cache.md#routing)."""
    conditional_disagg_config: ConditionalDisaggConfig | None = None
    max_retries: Count = 2
    """How many workers a request may lose."""
    max_queued_requests: Positive = 4096
    """With this many sequences waiting at one orchestrator, its requests get 429."""
    worker_wait_s: Amount = 120.0
    """How long a request waits when there is no generation worker."""
    queue_wait_s: Duration = 600.0
    """How long a request waits for room on a worker."""
    placement_wait_s: Duration = 60.0
    """How long a new worker waits for its `resources` on a Ray cluster."""
    shutdown_timeout_s: Amount = 30.0
    """How long requests in flight get to finish after SIGTERM or `baton stop`."""
    num_orchestrators: Annotated[Positive, Field(le=256)] = 1
    """How many [processes share the HTTP port](changing.md#several-orchestrators) under `baton serve`."""
    request_log: str | None = None
    """A file for [a JSON line about each request](cache.md#explanations), rotated at 100 MiB."""
    autoscaling: AutoscalingConfig | None = None
    simulation: SimulationConfig = SimulationConfig()
    context_servers: ServerConfig = ServerConfig()
    generation_servers: GenerationServerConfig = GenerationServerConfig()

    @model_validator(mode="after")
    def _roles_can_pair(self) -> Self:
        context, generation = self.context_servers, self.generation_servers
        for key in ("tokens_per_block", "dtype"):
            values = [getattr(servers.kv_cache_config, key) for servers in (context, generation)]
            if context.num_instances and values[0] != values[1] and "auto" not in values:
                raise ValueError(
                    f"kv_cache_config.{key} is {values[0]} for context_servers and {values[1]} for generation_servers; "
                    "blocks can move between them only if it is equal"
                )
        urls = context.urls + generation.urls
        if repeated := [url for url in urls if urls.count(url) > 1]:
            raise ValueError(f"urls lists {repeated[0]} twice; each worker needs its own")
        return self

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile is set, but ssl_certfile is not; TLS needs the certificate too")
        return self

    @model_validator(mode="after")
    def _starts_within_bounds(self) -> Self:
        context, generation = (self.servers(role).num_instances for role in ROLES)
        if (bounds := self.autoscaling) and not (
            context >= bounds.min_context_workers
            and generation >= bounds.min_generation_workers
            and context + generation <= bounds.max_workers
        ):
            raise ValueError(
                f"num_instances are {context} and {generation}, but autoscaling keeps at least "
                f"{bounds.min_context_workers} and {bounds.min_generation_workers}, and at most "
                f"{bounds.max_workers} in all; start within those bounds"
            )
        return self

    def servers(self, role: RoleName) -> ServerConfig:
        return self.context_servers if role == "context" else self.generation_servers

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [str(self.model)]
