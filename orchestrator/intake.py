"""The door: a request becomes records here, or is refused. Nothing after it checks input again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BadRequest
from baton.record import Record
from orchestrator.audio.speech import Speech
from orchestrator.choice import Reading
from orchestrator.fleet import Capacity
from orchestrator.prompts import Prompt, Prompts
from orchestrator.records import Records
from orchestrator.schemas import MAX_CHOICES, ChatRequest, CompletionRequest, Generation, ResponseFormat
from orchestrator.text import harmony, reasoning
from orchestrator.text.grammars import Calls, GrammarWriter
from orchestrator.text.parts import Parser, PlainText
from orchestrator.text.reasoning import ReasoningParser, Thinking
from orchestrator.text.tool_calls import ToolCallParser

DEFAULT_COMPLETION_TOKENS = 16
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Question:
    prompts: list[Prompt]
    records: list[Record]
    """One for each prompt."""
    n: int
    """How many choices each has."""
    conversation: str
    """The client's own name for the conversation, if it gave one."""
    block_size: int
    reading: Reading
    grammar_param: str = "response_format"


class Form(NamedTuple):
    """How a chat's answer is held to its format, and read."""

    grammar: str
    parser: Callable[[], Parser]
    markers: list[str]


class Intake:
    def __init__(self, config: Config, checkpoint: Checkpoint, prompts: Prompts) -> None:
        self._prompts = prompts
        self.records = Records(config, checkpoint, prompts)
        self.speech = Speech.of(checkpoint, prompts.tokenizer)

    def chat(self, request: ChatRequest, capacity: Capacity, *, trim_max_tokens: bool = False) -> Question:
        """`trim_max_tokens` is for APIs whose clients must name a maximum without knowing the model."""
        self._refuse_text_to_whisper()
        if request.top_logprobs and not request.logprobs:
            raise BadRequest("top_logprobs needs logprobs: true", param="top_logprobs")
        prompt = self._prompts.of_conversation(request, capacity.prompt, capacity.block_size)
        max_tokens = request.max_completion_tokens or request.max_tokens
        record = self.records.open(request, prompt, "messages", capacity, max_tokens, trim=trim_max_tokens)
        if request.logprobs:
            record.sampling.top_logprobs = request.top_logprobs
        calls, continues = self._calls(request), request.continue_final_message
        form = (
            self._harmony_form(request, calls)
            if self._prompts.speaks_harmony
            else self._tagged_form(request, prompt, calls)
        )
        record.grammar = form.grammar
        reading = self._reading(request, form.parser, form.markers, continues_prompt=continues)
        param = "tools" if calls else "response_format"
        return Question([prompt], [record], request.n, request.prompt_cache_key, capacity.block_size, reading, param)

    def completion(self, request: CompletionRequest, capacity: Capacity) -> Question:
        self._refuse_text_to_whisper()
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise BadRequest(
                f"{len(request.prompt)} prompts with n={request.n} exceed {MAX_CHOICES} choices", param="n"
            )
        if request.max_tokens == 0 and not request.echo:
            raise BadRequest("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        max_tokens = (
            max(DEFAULT_COMPLETION_TOKENS, request.min_tokens) if request.max_tokens is None else request.max_tokens
        )
        grammar, trim = self._grammar(request.response_format, None, Thinking.NEVER), request.max_tokens is None
        prompts, records = [], []
        for tokens in request.prompt:
            if isinstance(tokens, str):
                special = request.add_special_tokens
                tokens = self._prompts.encode(tokens, "prompt", capacity.prompt, add_special_tokens=special)
            prompts.append(prompt := Prompt(tokens, self._prompts.tokenizer))
            record = self.records.open(
                request, prompt, "prompt", capacity, max(1, max_tokens), trim=trim, prompts=len(request.prompt)
            )
            record.grammar = grammar
            if request.logprobs is not None:
                record.sampling.top_logprobs = request.logprobs
                if request.echo:
                    record.sampling.scored_from = 0
            records.append(record)
        reading = self._reading(request, PlainText, [], continues_prompt=True, silent=not max_tokens)
        return Question(prompts, records, request.n, request.prompt_cache_key, capacity.block_size, reading)

    def _refuse_text_to_whisper(self) -> None:
        if self.speech:
            raise BadRequest("this model only transcribes; use /v1/audio/transcriptions", param="model")

    def _tagged_form(self, request: ChatRequest, prompt: Prompt, calls: Calls | None) -> Form:
        may_think = self._prompts.reasons and not request.continue_final_message
        thinking = reasoning.thinking_after(prompt.text) if may_think else Thinking.NEVER
        markers = [reasoning.OPEN, reasoning.CLOSE] if thinking is not Thinking.NEVER else []
        markers += [calls.form.trigger, calls.form.middle, calls.form.tail] if calls else []

        def parser() -> Parser:
            rest: Parser = PlainText()
            if calls:
                only_at_start = calls.form.only_at_start or request.response_format.type != "text"
                rest = ToolCallParser(calls.form, only_at_start=only_at_start)
            return rest if thinking is Thinking.NEVER else ReasoningParser(thinking, rest)

        return Form(self._grammar(request.response_format, calls, thinking), parser, markers)

    def _harmony_form(self, request: ChatRequest, calls: Calls | None) -> Form:
        writer, continues = GrammarWriter(self._prompts.tokenizer.added), request.continue_final_message
        body = _body(writer, request.response_format)
        if (body or request.tools) and not continues:
            body = writer.harmony(calls, body)
        grammar = writer.finish(body, Thinking.NEVER) if body else ""
        return Form(grammar, lambda: harmony.HarmonyParser(within_answer=continues), harmony.MARKERS)

    def _calls(self, request: ChatRequest) -> Calls | None:
        choice = request.tool_choice
        functions = {tool.function.name: tool.function for tool in request.tools}
        if len(functions) < len(request.tools):
            raise BadRequest("tools has two functions with the same name", param="tools")
        if choice.type == "none" or (choice.type == "auto" and not functions):
            return None
        if choice.type == "function":
            functions = {
                name: each for name, each in functions.items() if choice.function and name == choice.function.name
            }
        if not functions:
            raise BadRequest("tool_choice asks for a function that tools does not have", param="tool_choice")
        schemas = {name: {"type": "object"} | (each.parameters or NO_PARAMETERS) for name, each in functions.items()}
        for name, schema in schemas.items():
            if schema["type"] != "object":
                raise BadRequest(f"tools: the parameters of {name} must have type object", param="tools")
        parallel = request.parallel_tool_calls and choice.type != "function"
        return Calls(self._prompts.tool_format, schemas, required=choice.type != "auto", parallel=parallel)

    def _grammar(self, form: ResponseFormat, calls: Calls | None, thinking: Thinking) -> str:
        writer = GrammarWriter(self._prompts.tokenizer.added)
        body = _body(writer, form)
        if calls:
            body = writer.tool_calls(calls, otherwise=body)
        return writer.finish(body, thinking) if body else ""

    def _reading(
        self,
        request: Generation,
        parser: Callable[[], Parser],
        markers: list[str],
        *,
        continues_prompt: bool,
        silent: bool = False,
    ) -> Reading:
        added, tags = self._prompts.tokenizer.added, request.response_format.structures or []
        markers = markers + [marker for tag in tags for marker in (tag.begin, tag.end)]
        return Reading(
            tokenizer=self._prompts.tokenizer,
            parser=parser,
            stop=list(filter(None, request.stop)),
            include_stop=request.include_stop_str_in_output,
            skip_special_tokens=request.skip_special_tokens,
            shown={token: text for marker in markers for text, token in added.items() if text in marker},
            continues_prompt=continues_prompt,
            silent=silent,
        )


def _body(writer: GrammarWriter, form: ResponseFormat) -> str | None:
    if form.type in ("json_object", "json_schema"):
        schema = form.json_schema.schema_ if form.json_schema else form.schema_
        return writer.json_schema({"type": "object"} if schema is None else schema)
    if form.type == "structural_tag":
        return writer.structural_tags(
            form.triggers, [(tag.begin, tag.schema_, tag.end) for tag in form.structures or []]
        )
    if form.type == "regex":
        return writer.regex(str(form.regex))
    return writer.ebnf(str(form.ebnf)) if form.type == "ebnf" else None
