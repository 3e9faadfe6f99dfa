from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Record(_message.Message):
    __slots__ = ("prompt", "sampling", "sequences", "grammar", "cache_salt", "priority", "arrived_s", "media", "finished")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_S_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    prompt: Tokens
    sampling: Sampling
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    grammar: str
    cache_salt: str
    priority: int
    arrived_s: float
    media: _containers.RepeatedCompositeFieldContainer[Medium]
    finished: _containers.RepeatedCompositeFieldContainer[Sequence]
    def __init__(self, prompt: _Optional[_Union[Tokens, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., grammar: _Optional[str] = ..., cache_salt: _Optional[str] = ..., priority: _Optional[int] = ..., arrived_s: _Optional[float] = ..., media: _Optional[_Iterable[_Union[Medium, _Mapping]]] = ..., finished: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("width", "data")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    width: int
    data: bytes
    def __init__(self, width: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Medium(_message.Message):
    __slots__ = ("digest", "part", "start", "stop")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    part: int
    start: int
    stop: int
    def __init__(self, digest: _Optional[bytes] = ..., part: _Optional[int] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ("index", "tokens", "logprob")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    index: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprob: float
    def __init__(self, index: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprob: _Optional[float] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("seed", "temperature", "top_k", "top_p", "min_p", "max_tokens", "min_tokens", "stop_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "top_logprobs", "scored_from", "watched_tokens", "returns_logits", "beams", "speech")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SCORED_FROM_FIELD_NUMBER: _ClassVar[int]
    WATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETURNS_LOGITS_FIELD_NUMBER: _ClassVar[int]
    BEAMS_FIELD_NUMBER: _ClassVar[int]
    SPEECH_FIELD_NUMBER: _ClassVar[int]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    max_tokens: int
    min_tokens: int
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    top_logprobs: int
    scored_from: int
    watched_tokens: _containers.RepeatedScalarFieldContainer[int]
    returns_logits: bool
    beams: BeamSearch
    speech: SpeechRules
    def __init__(self, seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., top_logprobs: _Optional[int] = ..., scored_from: _Optional[int] = ..., watched_tokens: _Optional[_Iterable[int]] = ..., returns_logits: bool = ..., beams: _Optional[_Union[BeamSearch, _Mapping]] = ..., speech: _Optional[_Union[SpeechRules, _Mapping]] = ...) -> None: ...

class BeamSearch(_message.Message):
    __slots__ = ("width", "length_penalty", "stopping")
    class Stopping(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        NO_BETTER_NOW: _ClassVar[BeamSearch.Stopping]
        ENOUGH_FINISHED: _ClassVar[BeamSearch.Stopping]
        NO_BETTER_EVER: _ClassVar[BeamSearch.Stopping]
    NO_BETTER_NOW: BeamSearch.Stopping
    ENOUGH_FINISHED: BeamSearch.Stopping
    NO_BETTER_EVER: BeamSearch.Stopping
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    width: int
    length_penalty: float
    stopping: BeamSearch.Stopping
    def __init__(self, width: _Optional[int] = ..., length_penalty: _Optional[float] = ..., stopping: _Optional[_Union[BeamSearch.Stopping, str]] = ...) -> None: ...

class SpeechRules(_message.Message):
    __slots__ = ("suppressed", "suppressed_first", "end_of_text", "first_timestamp")
    SUPPRESSED_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_FIRST_FIELD_NUMBER: _ClassVar[int]
    END_OF_TEXT_FIELD_NUMBER: _ClassVar[int]
    FIRST_TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    suppressed: _containers.RepeatedScalarFieldContainer[int]
    suppressed_first: _containers.RepeatedScalarFieldContainer[int]
    end_of_text: int
    first_timestamp: int
    def __init__(self, suppressed: _Optional[_Iterable[int]] = ..., suppressed_first: _Optional[_Iterable[int]] = ..., end_of_text: _Optional[int] = ..., first_timestamp: _Optional[int] = ...) -> None: ...

class Moves(_message.Message):
    __slots__ = ("parents", "tokens", "logprobs")
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    parents: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, parents: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("resumes", "offers", "cancels", "truncations")
    RESUMES_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATIONS_FIELD_NUMBER: _ClassVar[int]
    resumes: _containers.RepeatedCompositeFieldContainer[Resume]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    cancels: _containers.RepeatedScalarFieldContainer[int]
    truncations: _containers.RepeatedCompositeFieldContainer[Truncation]
    def __init__(self, resumes: _Optional[_Iterable[_Union[Resume, _Mapping]]] = ..., offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ..., cancels: _Optional[_Iterable[int]] = ..., truncations: _Optional[_Iterable[_Union[Truncation, _Mapping]]] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("leg", "record", "lenders", "reserve", "history")
    LEG_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    LENDERS_FIELD_NUMBER: _ClassVar[int]
    RESERVE_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    leg: int
    record: Record
    lenders: _containers.RepeatedCompositeFieldContainer[Lender]
    reserve: bool
    history: bytes
    def __init__(self, leg: _Optional[int] = ..., record: _Optional[_Union[Record, _Mapping]] = ..., lenders: _Optional[_Iterable[_Union[Lender, _Mapping]]] = ..., reserve: bool = ..., history: _Optional[bytes] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("conversation", "files")
    CONVERSATION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    conversation: bytes
    files: _containers.RepeatedCompositeFieldContainer[File]
    def __init__(self, conversation: _Optional[bytes] = ..., files: _Optional[_Iterable[_Union[File, _Mapping]]] = ...) -> None: ...

class File(_message.Message):
    __slots__ = ("digest", "data")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    data: bytes
    def __init__(self, digest: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("leg", "lender", "token", "moves")
    LEG_FIELD_NUMBER: _ClassVar[int]
    LENDER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    leg: int
    lender: Lender
    token: int
    moves: Moves
    def __init__(self, leg: _Optional[int] = ..., lender: _Optional[_Union[Lender, _Mapping]] = ..., token: _Optional[int] = ..., moves: _Optional[_Union[Moves, _Mapping]] = ...) -> None: ...

class Truncation(_message.Message):
    __slots__ = ("id", "cuts")
    ID_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    id: int
    cuts: _containers.RepeatedCompositeFieldContainer[Cut]
    def __init__(self, id: _Optional[int] = ..., cuts: _Optional[_Iterable[_Union[Cut, _Mapping]]] = ...) -> None: ...

class Cut(_message.Message):
    __slots__ = ("parent", "tokens", "keep_children")
    PARENT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    KEEP_CHILDREN_FIELD_NUMBER: _ClassVar[int]
    parent: bytes
    tokens: _containers.RepeatedScalarFieldContainer[int]
    keep_children: bool
    def __init__(self, parent: _Optional[bytes] = ..., tokens: _Optional[_Iterable[int]] = ..., keep_children: bool = ...) -> None: ...

class Lender(_message.Message):
    __slots__ = ("address", "tokens")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    address: str
    tokens: int
    def __init__(self, address: _Optional[str] = ..., tokens: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("hello", "load", "started", "token_legs", "tokens", "scores", "parked", "failures", "reserved", "progress", "cache", "freed", "branchings")
    class ProgressEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class FreedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_LEGS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    PARKED_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    BRANCHINGS_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    load: Load
    started: _containers.RepeatedCompositeFieldContainer[Started]
    token_legs: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    scores: _containers.RepeatedCompositeFieldContainer[Scores]
    parked: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[Failure]
    reserved: _containers.RepeatedScalarFieldContainer[int]
    progress: _containers.ScalarMap[int, int]
    cache: _containers.RepeatedCompositeFieldContainer[CacheEvents]
    freed: _containers.ScalarMap[int, int]
    branchings: _containers.RepeatedCompositeFieldContainer[Branching]
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., started: _Optional[_Iterable[_Union[Started, _Mapping]]] = ..., token_legs: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., scores: _Optional[_Iterable[_Union[Scores, _Mapping]]] = ..., parked: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[Failure, _Mapping]]] = ..., reserved: _Optional[_Iterable[int]] = ..., progress: _Optional[_Mapping[int, int]] = ..., cache: _Optional[_Iterable[_Union[CacheEvents, _Mapping]]] = ..., freed: _Optional[_Mapping[int, int]] = ..., branchings: _Optional[_Iterable[_Union[Branching, _Mapping]]] = ...) -> None: ...

class Branching(_message.Message):
    __slots__ = ("leg", "moves", "scores")
    LEG_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    leg: int
    moves: Moves
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    def __init__(self, leg: _Optional[int] = ..., moves: _Optional[_Union[Moves, _Mapping]] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ...) -> None: ...

class CacheEvents(_message.Message):
    __slots__ = ("stored", "evicted", "truncated")
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    stored: _containers.RepeatedScalarFieldContainer[bytes]
    evicted: _containers.RepeatedScalarFieldContainer[bytes]
    truncated: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, stored: _Optional[_Iterable[bytes]] = ..., evicted: _Optional[_Iterable[bytes]] = ..., truncated: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("fingerprint", "incarnation", "role", "host", "pid", "device", "max_seq_len", "pool_tokens", "reuses_blocks", "longest_tokens", "ranks")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    POOL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REUSES_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: Fingerprint
    incarnation: str
    role: str
    host: str
    pid: int
    device: str
    max_seq_len: int
    pool_tokens: int
    reuses_blocks: bool
    longest_tokens: int
    ranks: int
    def __init__(self, fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., incarnation: _Optional[str] = ..., role: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., max_seq_len: _Optional[int] = ..., pool_tokens: _Optional[int] = ..., reuses_blocks: bool = ..., longest_tokens: _Optional[int] = ..., ranks: _Optional[int] = ...) -> None: ...

class Fingerprint(_message.Message):
    __slots__ = ("protocol_version", "model", "weights_revision", "tokenizer", "dtype", "kv_dtype", "kv_layout", "tokens_per_block", "windows", "quantization")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_REVISION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KV_DTYPE_FIELD_NUMBER: _ClassVar[int]
    KV_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_BLOCK_FIELD_NUMBER: _ClassVar[int]
    WINDOWS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    model: str
    weights_revision: str
    tokenizer: str
    dtype: str
    kv_dtype: str
    kv_layout: str
    tokens_per_block: int
    windows: _containers.RepeatedScalarFieldContainer[int]
    quantization: str
    def __init__(self, protocol_version: _Optional[int] = ..., model: _Optional[str] = ..., weights_revision: _Optional[str] = ..., tokenizer: _Optional[str] = ..., dtype: _Optional[str] = ..., kv_dtype: _Optional[str] = ..., kv_layout: _Optional[str] = ..., tokens_per_block: _Optional[int] = ..., windows: _Optional[_Iterable[int]] = ..., quantization: _Optional[str] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("waiting", "running", "free_blocks", "cached_blocks", "active_blocks", "prefill_tokens", "preemptions", "host_free_blocks", "host_cached_blocks", "host_active_blocks")
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    FREE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    HOST_FREE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOST_ACTIVE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    waiting: int
    running: int
    free_blocks: int
    cached_blocks: int
    active_blocks: int
    prefill_tokens: int
    preemptions: int
    host_free_blocks: int
    host_cached_blocks: int
    host_active_blocks: int
    def __init__(self, waiting: _Optional[int] = ..., running: _Optional[int] = ..., free_blocks: _Optional[int] = ..., cached_blocks: _Optional[int] = ..., active_blocks: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., host_free_blocks: _Optional[int] = ..., host_cached_blocks: _Optional[int] = ..., host_active_blocks: _Optional[int] = ...) -> None: ...

class Started(_message.Message):
    __slots__ = ("leg", "device_tokens", "transfers", "planning_ns", "age_s")
    LEG_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    PLANNING_NS_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    leg: int
    device_tokens: int
    transfers: _containers.RepeatedCompositeFieldContainer[Transfer]
    planning_ns: int
    age_s: float
    def __init__(self, leg: _Optional[int] = ..., device_tokens: _Optional[int] = ..., transfers: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., planning_ns: _Optional[int] = ..., age_s: _Optional[float] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("transport", "tokens", "bytes", "seconds")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    transport: str
    tokens: int
    bytes: int
    seconds: float
    def __init__(self, transport: _Optional[str] = ..., tokens: _Optional[int] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("leg", "scores")
    LEG_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    leg: int
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    def __init__(self, leg: _Optional[int] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("logprob", "top_tokens", "top_logprobs", "logits")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    logits: bytes
    def __init__(self, logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., logits: _Optional[bytes] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("leg", "message", "kind")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Failure.Kind]
        BAD_REQUEST: _ClassVar[Failure.Kind]
        HANDED_BACK: _ClassVar[Failure.Kind]
    INTERNAL: Failure.Kind
    BAD_REQUEST: Failure.Kind
    HANDED_BACK: Failure.Kind
    LEG_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    leg: int
    message: str
    kind: Failure.Kind
    def __init__(self, leg: _Optional[int] = ..., message: _Optional[str] = ..., kind: _Optional[_Union[Failure.Kind, str]] = ...) -> None: ...

class Ask(_message.Message):
    __slots__ = ("fingerprint", "wants", "ranks")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    WANTS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    fingerprint: Fingerprint
    wants: _containers.RepeatedCompositeFieldContainer[Keys]
    ranks: int
    def __init__(self, fingerprint: _Optional[_Union[Fingerprint, _Mapping]] = ..., wants: _Optional[_Iterable[_Union[Keys, _Mapping]]] = ..., ranks: _Optional[int] = ...) -> None: ...

class Keys(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("counts", "blocks", "endpoints", "tickets", "held", "deferred")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    DEFERRED_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    endpoints: _containers.RepeatedCompositeFieldContainer[Endpoint]
    tickets: _containers.RepeatedScalarFieldContainer[bytes]
    held: bool
    deferred: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., blocks: _Optional[_Iterable[int]] = ..., endpoints: _Optional[_Iterable[_Union[Endpoint, _Mapping]]] = ..., tickets: _Optional[_Iterable[bytes]] = ..., held: bool = ..., deferred: _Optional[_Iterable[int]] = ...) -> None: ...

class Endpoint(_message.Message):
    __slots__ = ("pid_space", "pid", "segment", "cuda_handle", "cuda_offset", "tcp_port")
    PID_SPACE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    CUDA_HANDLE_FIELD_NUMBER: _ClassVar[int]
    CUDA_OFFSET_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    pid_space: str
    pid: int
    segment: str
    cuda_handle: bytes
    cuda_offset: int
    tcp_port: int
    def __init__(self, pid_space: _Optional[str] = ..., pid: _Optional[int] = ..., segment: _Optional[str] = ..., cuda_handle: _Optional[bytes] = ..., cuda_offset: _Optional[int] = ..., tcp_port: _Optional[int] = ...) -> None: ...

class RankOrder(_message.Message):
    __slots__ = ("pool", "pool_bytes", "clones", "step")
    POOL_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    CLONES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    pool: Endpoint
    pool_bytes: int
    clones: _containers.RepeatedScalarFieldContainer[int]
    step: _containers.RepeatedCompositeFieldContainer[Numbers]
    def __init__(self, pool: _Optional[_Union[Endpoint, _Mapping]] = ..., pool_bytes: _Optional[int] = ..., clones: _Optional[_Iterable[int]] = ..., step: _Optional[_Iterable[_Union[Numbers, _Mapping]]] = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("shape", "int32s")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INT32S_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    int32s: bytes
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., int32s: _Optional[bytes] = ...) -> None: ...
