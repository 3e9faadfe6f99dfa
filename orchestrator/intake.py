"""The door: a request becomes records here, or is refused. Nothing after it checks input again."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton import worker_pb2 as pb
from baton.checkpoint import Checkpoint
from baton.errors import BadRequest
from baton.record import Record, Sequence
from orchestrator.choice import Reading
from orchestrator.fleet import Capacity
from orchestrator.prompts import Prompt, Prompts
from orchestrator.schemas import MAX_CHOICES, ChatRequest, CompletionRequest, Generation, ResponseFormat
from orchestrator.text import reasoning
from orchestrator.text.grammars import Calls, GrammarWriter
from orchestrator.text.parts import Parser, PlainText
from orchestrator.text.reasoning import ReasoningParser, Thinking
from orchestrator.text.tool_calls import ToolCallParser

GREEDY_BELOW = 1e-5
DEFAULT_COMPLETION_TOKENS = 16
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Question:
    prompts: list[Prompt]
    records: list[Record]
    """One for each prompt."""
    conversation: str
    """The client's own name for the conversation, if it gave one."""
    block_size: int
    reading: Reading
    grammar_param: str = "response_format"


class Intake:
    def __init__(self, checkpoint: Checkpoint, prompts: Prompts) -> None:
        self._prompts = prompts
        self._eos_tokens = checkpoint.eos_tokens
        self._defaults = checkpoint.generation_config

    def chat(self, request: ChatRequest, capacity: Capacity, *, trim_max_tokens: bool = False) -> Question:
        """`trim_max_tokens` is for APIs whose clients must name a maximum without knowing the model."""
        if request.top_logprobs and not request.logprobs:
            raise BadRequest("top_logprobs needs logprobs: true", param="top_logprobs")
        prompt = self._prompts.of_conversation(request, capacity.prompt, capacity.block_size)
        max_tokens = request.max_completion_tokens or request.max_tokens
        record = self._record(request, prompt.tokens, "messages", max_tokens, capacity, trim_max_tokens)
        if request.logprobs:
            record.sampling.top_logprobs = request.top_logprobs

        may_think = self._prompts.reasons and not request.continue_final_message
        thinking = reasoning.thinking_after(prompt.text) if may_think else Thinking.NEVER
        calls = self._calls(request)
        record.grammar = self._grammar(request.response_format, calls, thinking)
        markers = [reasoning.OPEN, reasoning.CLOSE] if thinking is not Thinking.NEVER else []
        markers += [calls.form.trigger, calls.form.middle, calls.form.tail] if calls else []
        if request.response_format.structures:
            markers += [marker for tag in request.response_format.structures for marker in (tag.begin, tag.end)]

        def parser() -> Parser:
            rest: Parser = PlainText()
            if calls:
                only_at_start = calls.form.only_at_start or request.response_format.type != "text"
                rest = ToolCallParser(calls.form, only_at_start=only_at_start)
            return rest if thinking is Thinking.NEVER else ReasoningParser(thinking, rest)

        reading = self._reading(request, parser, markers, continues_prompt=request.continue_final_message)
        return Question(
            [prompt],
            [record],
            request.prompt_cache_key,
            capacity.block_size,
            reading,
            "tools" if calls else "response_format",
        )

    def completion(self, request: CompletionRequest, capacity: Capacity) -> Question:
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise BadRequest(
                f"{len(request.prompt)} prompts with n={request.n} exceed {MAX_CHOICES} choices", param="n"
            )
        if request.max_tokens == 0 and not request.echo:
            raise BadRequest("max_tokens must be at least 1, unless echo is set", param="max_tokens")
        max_tokens = (
            max(DEFAULT_COMPLETION_TOKENS, request.min_tokens) if request.max_tokens is None else request.max_tokens
        )
        grammar, records = self._grammar(request.response_format, None, Thinking.NEVER), []
        for prompt in request.prompt:
            if isinstance(prompt, str):
                prompt = self._prompts.encode(
                    prompt, "prompt", capacity.prompt, add_special_tokens=request.add_special_tokens
                )
            record = self._record(request, prompt, "prompt", max(1, max_tokens), capacity, request.max_tokens is None)
            record.grammar = grammar
            if request.logprobs is not None:
                record.sampling.top_logprobs, record.sampling.prompt_logprobs = request.logprobs, request.echo
            records.append(record)
        markers = [marker for tag in request.response_format.structures or [] for marker in (tag.begin, tag.end)]
        reading = self._reading(request, PlainText, markers, continues_prompt=True, silent=not max_tokens)
        prompts = [Prompt(record.prompt, self._prompts.tokenizer) for record in records]
        return Question(prompts, records, request.prompt_cache_key, capacity.block_size, reading)

    def _record(
        self, request: Generation, prompt: list[int], param: str, max_tokens: int | None, capacity: Capacity, trim: bool
    ) -> Record:
        if not prompt:
            raise BadRequest(f"{param} has no tokens", param=param)
        room = _room_after(len(prompt), param, None if trim else max_tokens, capacity)
        self._prompts.check_ids(prompt, param)
        sampling = self._sampling(request, min(max_tokens or room, room))
        sequences = [Sequence(index) for index in range(request.n)]
        return Record(prompt, sampling, sequences, "", request.cache_salt, request.priority, time.time())

    def _sampling(self, request: Generation, max_tokens: int) -> pb.Sampling:
        def setting(name: str, neutral: float) -> Any:
            return next(
                value for value in (getattr(request, name), self._defaults.get(name), neutral) if value is not None
            )

        self._prompts.check_ids(request.stop_token_ids, "stop_token_ids")
        self._prompts.check_ids(request.logit_bias, "logit_bias")
        if request.min_tokens > max_tokens:
            raise BadRequest(
                f"min_tokens is {request.min_tokens:,}; at most {max_tokens:,} can follow", param="min_tokens"
            )
        temperature, repetition_penalty = setting("temperature", 1.0), setting("repetition_penalty", 1.0)
        return pb.Sampling(
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            temperature=temperature if temperature >= GREEDY_BELOW else 0,
            top_k=min(max(0, setting("top_k", 0)), self._prompts.vocab_size),
            top_p=setting("top_p", 1.0),
            min_p=setting("min_p", 0.0),
            max_tokens=max_tokens,
            min_tokens=request.min_tokens,
            stop_tokens={*request.stop_token_ids, *([] if request.ignore_eos else self._eos_tokens)},
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=None if repetition_penalty == 1 else repetition_penalty,
            logit_bias=request.logit_bias,
        )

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
        writer, body = GrammarWriter(self._prompts.tokenizer.added), None
        if form.type in ("json_object", "json_schema"):
            schema = form.json_schema.schema_ if form.json_schema else form.schema_
            body = writer.json_schema({"type": "object"} if schema is None else schema)
        elif form.type == "regex":
            body = writer.regex(str(form.regex))
        elif form.type == "ebnf":
            body = writer.ebnf(str(form.ebnf))
        elif form.type == "structural_tag":
            body = writer.structural_tags(
                form.triggers, [(tag.begin, tag.schema_, tag.end) for tag in form.structures or []]
            )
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
        added = self._prompts.tokenizer.added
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


def _room_after(prompt_tokens: int, param: str, max_tokens: int | None, capacity: Capacity) -> int:
    """How many tokens can follow the prompt. An answer that would outgrow the pool just ends there."""
    if prompt_tokens > capacity.prompt:
        problem = f"{param} has {prompt_tokens:,} tokens, and at most {capacity.prompt:,} fit: {capacity.prompt_reason}"
        raise BadRequest(problem, param=param, code="context_length_exceeded")
    if max_tokens and prompt_tokens + max_tokens > capacity.max_seq_len:
        problem = (
            f"{param} has {prompt_tokens:,} tokens and max_tokens is {max_tokens:,}, but max_seq_len is "
            f"{capacity.max_seq_len}; ask for at most {capacity.max_seq_len - prompt_tokens:,}"
        )
        raise BadRequest(problem, param="max_tokens", code="context_length_exceeded")
    return min(capacity.max_seq_len, capacity.pool + 1) - prompt_tokens
