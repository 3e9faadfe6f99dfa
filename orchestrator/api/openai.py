"""OpenAI's chat and text completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate

from baton import worker_pb2 as pb
from baton.errors import ApiError
from orchestrator.answer import Answer, Usage
from orchestrator.api.wire import event, logits_field, openai_error
from orchestrator.choice import Delta
from orchestrator.fleet import Capacity
from orchestrator.intake import Intake, Question
from orchestrator.schemas import ChatRequest, CompletionRequest, Generation
from orchestrator.text.parts import Arguments, Call, Reasoning, Text, join
from orchestrator.text.template import Json
from orchestrator.text.tokenizer import Tokenizer


class OpenAiExchange(ABC):
    """A whole choice is worded as if it were one long first delta."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: Generation, question: Question, model: str) -> None:
        self.id = f"{self.id_prefix}-{secrets.token_hex(16)}"
        self.question = question
        self.streams = request.stream
        self._options = request.stream_options
        self._returns_ids, self._returns_logits = request.return_token_ids, request.return_generation_logits
        kind = self.chunk_object if self.streams else self.whole_object
        self._head = {"id": self.id, "object": kind, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()

    def events(self, answer: Answer, delta: Delta) -> Iterator[bytes]:
        if delta.parts or delta.scores or delta.finish_reason or self._returns_ids or delta.index not in self._begun:
            chunk = {**self._head, "choices": [self._choice(answer, delta)]}
            if self._options.continuous_usage_stats:
                chunk["usage"] = _usage(answer.usage)
            yield event(chunk)

    def last_events(self, answer: Answer) -> Iterator[bytes]:
        if self._options.include_usage:
            yield event({**self._head, "choices": [], "usage": _usage(answer.usage)})
        yield b"data: [DONE]\n\n"

    def error_event(self, error: ApiError) -> bytes:
        return event(openai_error(error))

    def whole(self, answer: Answer, choices: list[Delta]) -> Json:
        return {
            **self._head,
            "choices": [self._choice(answer, each) for each in choices],
            "usage": _usage(answer.usage),
        }

    def _choice(self, answer: Answer, delta: Delta) -> Json:
        choice = self._content(answer, delta, first=delta.index not in self._begun)
        self._begun.add(delta.index)
        if self._returns_ids:
            choice["token_ids"] = delta.tokens
        if self._returns_logits:
            choice["generation_logits"] = logits_field(delta.scores)
        return {"index": delta.index, **choice, "finish_reason": delta.finish_reason}

    @abstractmethod
    def _content(self, answer: Answer, delta: Delta, *, first: bool) -> Json: ...


class Chat(OpenAiExchange):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: Json, model: str, intake: Intake, capacity: Capacity) -> None:
        request = ChatRequest.parse(fields)
        super().__init__(request, intake.chat(request, capacity), model)
        self._calls_begun = [0] * request.n
        self._returns_logprobs = request.logprobs

    def _content(self, answer: Answer, delta: Delta, *, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": ""} if first else {}
        calls: list[Json] = []
        for part in join(delta.parts):
            match part:
                case Text(text):
                    message["content"] = text
                case Reasoning(text):
                    message["reasoning_content"] = text
                case Call(call_id, name):
                    self._calls_begun[delta.index] += 1
                    function = {"name": name, "arguments": ""}
                    calls.append(self._place(delta) | {"id": call_id, "type": "function", "function": function})
                case Arguments(text) if calls:
                    calls[-1]["function"]["arguments"] = text
                case Arguments(text):
                    calls.append(self._place(delta) | {"function": {"arguments": text}})
        if calls:
            message["tool_calls"] = calls
            if not self.streams:
                message["content"] = message["content"] or None
        logprobs = (
            {"content": _chat_logprobs(answer.tokenizer, delta)} if self._returns_logprobs and delta.scores else None
        )
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _place(self, delta: Delta) -> Json:
        return {"index": self._calls_begun[delta.index] - 1} if self.streams else {}


class Completion(OpenAiExchange):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, fields: Json, model: str, intake: Intake, capacity: Capacity) -> None:
        self._request = request = CompletionRequest.parse(fields)
        super().__init__(request, intake.completion(request, capacity), model)
        self._offsets = [0] * (request.n * len(request.prompt))

    def _content(self, answer: Answer, delta: Delta, *, first: bool) -> Json:
        text, tokens = "".join(part[0] for part in delta.parts), delta.tokens
        scores: Sequence[pb.Score | None] = delta.scores
        if first and self._request.echo:
            choice, given = answer.choices[delta.index], self._request.prompt[delta.index // self._request.n]
            text = (given if isinstance(given, str) else answer.tokenizer.decode(given)) + text
            tokens, scores = [*choice.relay.record.prompt, *tokens], [None, *choice.prompt_scores, *scores]
        wanted = self._request.logprobs is not None
        return {
            "text": text,
            "logprobs": self._logprobs(answer.tokenizer, delta.index, tokens, scores) if wanted else None,
        }

    def _logprobs(self, tokenizer: Tokenizer, index: int, tokens: list[int], scores: Sequence[pb.Score | None]) -> Json:
        """Nothing predicts a prompt's first token, so its score is None."""

        def top(token: int, score: pb.Score) -> Json:
            ranked = [*zip(score.top_tokens, score.top_logprobs, strict=True), (token, score.logprob)]
            return {_spell(tokenizer.token_bytes(each)): logprob for each, logprob in ranked}

        spelled = [tokenizer.token_bytes(token) for token in tokens]
        characters = (sum(byte & 0xC0 != 0x80 for byte in each) for each in spelled)  # Counts UTF-8 lead bytes.
        *offsets, self._offsets[index] = accumulate(characters, initial=self._offsets[index])
        return {
            "tokens": [_spell(each) for each in spelled],
            "token_logprobs": [None if score is None else score.logprob for score in scores],
            "top_logprobs": [
                None if score is None else top(token, score) for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }


def _chat_logprobs(tokenizer: Tokenizer, delta: Delta) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        spelled = tokenizer.token_bytes(token)
        return {"token": _spell(spelled), "logprob": logprob, "bytes": list(spelled)}

    return [
        entry(token, score.logprob) | {"top_logprobs": list(map(entry, score.top_tokens, score.top_logprobs))}
        for token, score in zip(delta.tokens, delta.scores, strict=True)
    ]


def _spell(token: bytes) -> str:
    """Part of a character is written as escapes, so that different tokens stay different."""
    return token.decode(errors="backslashreplace")


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
