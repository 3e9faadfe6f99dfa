"""OpenAI's chat and completion requests, with their limits. The other APIs are translated into these."""

import reprlib
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from baton.errors import BadRequest
from orchestrator.content import Content, Picture, text_of
from orchestrator.text.template import Json
from orchestrator.text.tool_calls import NAME

MAX_BEAMS = 32
MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 32
MAX_STOP_CHARS = 256
MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 512

# Fields of other servers that would change the answer, and so must not be ignored as unknown ones are.
UNSUPPORTED = {
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], "; use response_format"),
    **dict.fromkeys(["structured_outputs", "json_schema", "grammar", "regex", "ebnf"], "; use response_format"),
    **dict.fromkeys(["functions", "function_call"], "; use tools and tool_choice"),
    **dict.fromkeys(["bad_words", "allowed_token_ids"], "; use logit_bias"),
    "prompt_logprobs": "; use echo with logprobs on /v1/completions",
    **dict.fromkeys(["suffix", "audio", "truncate_prompt_tokens"], ""),
}

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(strict=True, ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=100)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Label = Annotated[str, Field(max_length=1024)]
ToolName = Annotated[str, Field(pattern=f"^{NAME}$")]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_CHARS)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Body(BaseModel):
    """Null stands for absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or None not in fields.values():
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def parse(cls, fields: Json) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            path = ".".join(map(str, first["loc"]))
            found = "" if isinstance(first["input"], dict) else f" (found {reprlib.repr(first['input'])})"
            problem = first["msg"].removeprefix("Value error, ")
            raise BadRequest(f"{path}: {problem}{found}", param=path) from None


class FunctionCall(Body):
    name: str
    arguments: Any = "{}"


class ToolCall(Body):
    id: str = ""
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field(default_factory=list)  # A default would be deep-copied for each message.
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role in ("system", "developer", "user") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    @property
    def text(self) -> str:
        return text_of(self.content)

    @property
    def pictures(self) -> list[Picture]:
        return [] if isinstance(self.content, str) else [part for part in self.content if isinstance(part, Picture)]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ToolChoice(Body):
    """Also given as just its type."""

    type: Literal["none", "auto", "required", "function"]
    function: Function | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice


class NamedSchema(Body):
    schema_: Json | bool = Field(alias="schema")


class Structure(NamedSchema):
    begin: str
    end: str


class TagContent(Body):
    type: Literal["json_schema"]
    json_schema: Json | bool


class Tag(Body):
    begin: str
    content: TagContent
    end: str


class TriggeredTags(Body):
    type: Literal["triggered_tags"]
    triggers: Items[str]
    tags: Items[Tag]
    at_least_one: Literal[False] = False
    stop_after_first: Literal[False] = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "regex", "ebnf", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: Json | bool | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    structures: Annotated[Items[Structure], Field(min_length=1, max_length=MAX_TOOLS)] | None = None
    triggers: Annotated[Items[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_STOP_STRINGS)] = []

    @model_validator(mode="before")
    @classmethod
    def _from_triggered_tags(cls, fields: Any) -> Any:
        """The spelling of structural tags that TensorRT-LLM and vLLM have from xgrammar."""
        if not isinstance(fields, dict) or fields.get("format") is None:
            return fields
        form = TriggeredTags.model_validate(fields["format"])
        structures = [{"begin": tag.begin, "schema": tag.content.json_schema, "end": tag.end} for tag in form.tags]
        return fields | {"triggers": form.triggers, "structures": structures}

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        needed = {"structural_tag": "structures"}.get(self.type, self.type)
        if getattr(self, needed, "") is None and not (self.type == "json_schema" and self.schema_ is not None):
            raise ValueError(f"type {self.type} needs the field {needed}")
        return self


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Decoding(Body):
    """How tokens are chosen, from text or from sound. An absent sampling field takes the model's own default."""

    model: str | None = None
    stream: bool = False
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    min_tokens: Annotated[int, Field(ge=0)] = 0
    temperature: Temperature | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] = {}
    stop_token_ids: Annotated[Items[TokenId], Field(max_length=1024)] = []
    ignore_eos: bool = False
    use_beam_search: bool = False
    best_of: Annotated[int, Field(ge=1)] | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1
    early_stopping: Annotated[bool | None, BeforeValidator(lambda value: None if value in ("never", 2) else value)] = (
        False
    )
    """None stands for `"never"`."""
    return_token_ids: bool = False
    return_generation_logits: bool = False
    cache_salt: Label = ""
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0

    @classmethod
    def parse(cls, fields: Json) -> Self:
        for name in UNSUPPORTED.keys() & fields.keys():
            if fields[name]:
                raise BadRequest(f"{name} is not supported{UNSUPPORTED[name]}", param=name)
        request = super().parse(fields)
        if not request.use_beam_search and request.best_of not in (None, 1, request.n):
            raise BadRequest("best_of must equal n, unless use_beam_search is set", param="best_of")
        if request.use_beam_search and not request.n <= request.beam_width <= MAX_BEAMS:
            problem = f"best_of, the number of beams, is {request.beam_width}; it must be from n to {MAX_BEAMS}"
            raise BadRequest(problem, param="best_of")
        return request

    @property
    def beam_width(self) -> int:
        return (self.best_of or self.n) if self.use_beam_search else 0


class Generation(Decoding):
    """What chat and completion requests share."""

    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    stop: StopStrings = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))
    prompt_cache_key: Label = ""


class Conversation(Body):
    """All that decides how messages become a prompt."""

    model: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = []
    chat_template_kwargs: Json = {}
    reasoning_effort: Label | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    cache_salt: Label = ""


class ChatRequest(Generation, Conversation):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: ToolChoice = Field(default_factory=lambda: ToolChoice(type="auto"))
    parallel_tool_calls: bool = True


def _as_batch(prompt: Any) -> Any:
    """One prompt or several, each as text or as token ids."""
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    for each in prompts:
        if not isinstance(each, str) and not (isinstance(each, list) and set(map(type, each)) <= {int}):
            raise ValueError("should be text, token ids, or a list of either")
    return prompts


class CompletionRequest(Generation):
    prompt: Annotated[list[Any], Field(max_length=MAX_CHOICES), BeforeValidator(_as_batch)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True
