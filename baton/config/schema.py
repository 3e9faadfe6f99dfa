"""Every config key, with its type and default."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ByteSize, ConfigDict, Field, model_validator

from baton.protocol import split_address

RoleName = Literal["context", "generation"]
ROLES: tuple[RoleName, ...] = get_args(RoleName)


def _number(value: Any) -> Any:
    """YAML reads `1e9` as text, and `yes` as a boolean that would pass for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _any_case(kind: Any, **aliases: str) -> BeforeValidator:
    spellings = {choice.lower(): choice for choice in get_args(kind)} | aliases
    return BeforeValidator(lambda value: spellings.get(value.lower(), value) if isinstance(value, str) else value)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _address(url: str) -> str:
    address = url.removeprefix("http://").rstrip("/")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < split_address(address)[1] < 65536:
        raise ValueError("should be host:port")
    return address


Number = BeforeValidator(_number)
Count = Annotated[int, Field(ge=0), Number]
Positive = Annotated[int, Field(ge=1), Number]

Device = Literal["auto", "cuda", "cpu", "simulated"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
LoadFormat = Literal["auto", "dummy"]
ScheduleStyle = Literal["context_first", "generation_first"]
RouterType = Literal["kv_cache_aware", "round_robin", "load_balancing", "conversation"]
CapacityPolicy = Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"]
Backend = Literal["DEFAULT", "TCP"]
DecodingType = Literal["NGram"]
ToolParser = Literal["auto", "hermes", "llama3", "mistral"]
ReasoningParser = Literal["auto", "think", "none"]

AnyDtype = Annotated[Dtype, _any_case(Dtype, fp32="float32", bf16="bfloat16", fp16="float16", half="float16")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class RouterConfig(Section):
    type: Annotated[RouterType, _any_case(RouterType)] = "kv_cache_aware"


class KvCacheConfig(Section):
    tokens_per_block: Annotated[Positive, Field(le=1024)] = 16
    max_tokens: Positive | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, le=1), Number] = 0.9
    host_cache_size: Annotated[ByteSize, Field(ge=0), Number] = ByteSize(0)
    enable_block_reuse: bool = True
    dtype: AnyDtype = "auto"

    @model_validator(mode="after")
    def _holds_a_block(self) -> Self:
        if self.max_tokens is not None and self.max_tokens < self.tokens_per_block:
            raise ValueError(f"max_tokens ({self.max_tokens}) is less than one block of {self.tokens_per_block}")
        return self


class SchedulerConfig(Section):
    capacity_scheduler_policy: Annotated[CapacityPolicy, _any_case(CapacityPolicy)] = "MAX_UTILIZATION"


class TransceiverConfig(Section):
    backend: Annotated[Backend, _any_case(Backend)] = "DEFAULT"


class SpeculativeConfig(Section):
    decoding_type: Annotated[DecodingType, _any_case(DecodingType)] = "NGram"
    max_draft_len: Count = 4


class ServerConfig(Section):
    num_instances: Annotated[Count, Field(le=4096)] = 1
    urls: Annotated[list[Annotated[str, AfterValidator(_address)]], BeforeValidator(_listed)] = []
    router: RouterConfig = RouterConfig()
    tensor_parallel_size: Positive = 1
    max_batch_size: Positive = 256
    max_num_tokens: Positive = 8192
    max_seq_len: Annotated[Positive, Field(ge=2)] | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    cache_transceiver_config: TransceiverConfig = TransceiverConfig()

    @model_validator(mode="before")
    @classmethod
    def _one_instance_for_each_url(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(urls := _listed(keys.get("urls")), list) and urls:
            return {"num_instances": len(urls)} | keys
        return keys

    @model_validator(mode="after")
    def _urls_match_instances(self) -> Self:
        if self.urls and len(self.urls) != self.num_instances:
            raise ValueError(f"num_instances is {self.num_instances}, but urls lists {len(self.urls)}")
        return self


class GenerationServerConfig(ServerConfig):
    num_instances: Annotated[Positive, Field(le=4096)] = 1
    speculative_config: SpeculativeConfig = SpeculativeConfig()


class ConditionalDisaggConfig(Section):
    max_local_prefill_length: Count = 0


class SimulationConfig(Section):
    speedup: Annotated[float, Field(ge=0), Number] = 1.0


class Config(Section):
    model: str | None = None
    revision: str = "main"
    served_model_name: Annotated[list[str], BeforeValidator(_listed)] = []
    chat_template: str | None = None
    tool_parser: Annotated[ToolParser, _any_case(ToolParser, qwen3="hermes", llama3_json="llama3")] = "auto"
    reasoning_parser: Annotated[ReasoningParser, _any_case(ReasoningParser, qwen3="think", deepseek_r1="think")] = (
        "auto"
    )
    hostname: Annotated[str, Field(min_length=1)] = "localhost"
    port: Annotated[Count, Field(le=65535)] = 8000
    device: Annotated[Device, _any_case(Device)] = "auto"
    dtype: AnyDtype = "auto"
    load_format: Annotated[LoadFormat, _any_case(LoadFormat)] = "auto"
    gen_strip_message_history: bool = False
    gather_generation_logits: bool = False
    allowed_media_domains: Annotated[list[str], BeforeValidator(_listed)] = []
    schedule_style: Annotated[ScheduleStyle, _any_case(ScheduleStyle)] = "context_first"
    conditional_disagg_config: ConditionalDisaggConfig | None = None
    max_retries: Count = 2
    max_queued_requests: Positive = 4096
    worker_wait_s: Annotated[float, Field(ge=0), Number] = 120.0
    queue_wait_s: Annotated[float, Field(gt=0), Number] = 600.0
    num_orchestrators: Positive = 1
    request_log: str | None = None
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

    def servers(self, role: RoleName) -> ServerConfig:
        return self.context_servers if role == "context" else self.generation_servers

    @property
    def model_names(self) -> list[str]:
        return self.served_model_name or [str(self.model)]
