"""From messages or text to the tokens that the model sees."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import orjson

from baton import worker_pb2 as pb
from baton.block_keys import BlockKey
from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BadRequest
from baton.pictures import Tiling
from orchestrator.pictures import PLACE, Pictures
from orchestrator.schemas import Conversation, Message
from orchestrator.text import reasoning, tool_calls
from orchestrator.text.harmony import CHANNEL, HarmonyTemplate
from orchestrator.text.memo import PromptMemo
from orchestrator.text.template import ChatTemplate, Json, Template
from orchestrator.text.tokenizer import Tokenizer

END_OF_FINAL_MESSAGE = "\x00baton-continues-here\x00"
BROKEN_PLACE = "<\u200bimage>"

TRIVIAL_TOKENS, TRIVIAL_CHARS = 4, 12
"""Prompts that share no more than this of their own text are strangers, and do not count as having diverged."""


@dataclass(frozen=True)
class Prompt:
    """A prompt's tokens, with what the orchestrator knows of where they came from."""

    tokens: Sequence[int]
    tokenizer: Tokenizer
    keys: list[BlockKey] = field(default_factory=list)
    """Of its leading blocks, if they are known already."""
    text: str = ""
    conversation: Conversation | None = None
    media: list[pb.Medium] = field(default_factory=list)
    files: dict[bytes, bytes | memoryview] = field(default_factory=dict)
    """The media's, by digest."""
    latest_files: Collection[bytes] = ()
    """The digests of those in the last message."""

    def history(self, *, messages: bool, stripped: bool, every_file: bool) -> bytes:
        """What travels beside the record. A stripped history has the last message and the tools."""
        digests = self.latest_files if stripped and not every_file else self.files
        history = pb.History(files=[pb.File(digest=digest, data=bytes(self.files[digest])) for digest in digests])
        if messages and (conversation := self.conversation):
            if stripped:
                conversation = conversation.model_copy(update={"messages": conversation.messages[-1:]})
            fields = conversation.model_dump_json(include={"messages", "tools"}, exclude_defaults=True)
            history.conversation = fields.encode()
        return history.SerializeToString()

    def opening(self) -> bytes:
        """A digest of what stays the same in every turn of a conversation."""
        messages = self.conversation.messages if self.conversation else []
        first = next((index for index, message in enumerate(messages) if message.role == "user"), 0)
        words = orjson.dumps([message.text for message in messages[: first + 1]] or list(self.tokens[:64]))
        return sha256(words if messages else words + b"".join(self.files)).digest()

    def describe_place(self, token: int) -> str | None:
        """Where a token stands, counting from 0. None if next to nothing of the client's own text precedes it."""
        if not self.conversation:
            return f"token {token}" if token > TRIVIAL_TOKENS else None
        decode, is_early = self.tokenizer.decode, token < len(self.tokens) // 2
        offset = len(decode(self.tokens[:token])) if is_early else len(self.text) - len(decode(self.tokens[token:]))
        # Going back from the end: a message is taken to run until the text of the next begins.
        start = len(self.text)
        for index, message in reversed(list(enumerate(self.conversation.messages))):
            content = message.text.strip() or "".join(call.function.name for call in message.tool_calls[:1])
            if content and (found := self.text.rfind(content, 0, start)) >= 0 and (start := found) <= offset:
                return f"token {token}, in message {index}" if index or offset - start > TRIVIAL_CHARS else None
        return None


class Prompts:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        self.pictures = Pictures(tiling, config.allowed_media_domains) if (tiling := Tiling.of(checkpoint)) else None
        self.vocab_size = checkpoint.vocab_size
        self.has_spare_tokens = max(self.tokenizer.backend.get_vocab().values()) >= self.vocab_size
        """Whether text can give an id that the model lacks."""
        self.speaks_harmony = checkpoint.is_gpt_oss and CHANNEL in self.tokenizer.added
        writes_harmony = self.speaks_harmony and not config.chat_template
        template: Template | None = (
            HarmonyTemplate() if writes_harmony else ChatTemplate.load(checkpoint, config.chat_template)
        )
        self._template = template
        self._memo = PromptMemo(
            self.tokenizer, " ".join([template.source, *template.special_tokens.values()]) if template else ""
        )
        self.tool_format = tool_calls.choose_format(config.tool_parser, template) if template else tool_calls.HERMES
        thinks = template is not None and reasoning.CLOSE in template.source
        self.reasons = thinks if config.reasoning_parser == "auto" else config.reasoning_parser == "think"

    def of_conversation(self, conversation: Conversation, limit: int, block_size: int | None) -> Prompt:
        """The template writes any BOS itself, so the tokenizer adds none. Without a block size, there are no keys."""
        text = self.render(conversation)
        self._check_length(text, "messages", limit)
        if self.pictures and any(message.pictures for message in conversation.messages):
            return self._with_pictures(self.pictures, conversation, text)
        if block_size is None:
            return Prompt(self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer)
        tokens, keys = self._memo.encode(text, conversation.cache_salt, block_size)
        return Prompt(tokens, self.tokenizer, keys, text, conversation)

    def render(self, conversation: Conversation) -> str:
        if not (template := self._template):
            problem = "this model has no chat template; use /v1/completions, or set chat_template in the config"
            raise BadRequest(problem, param="messages")
        messages = [self._for_template(message) for message in conversation.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools] or None
        if not template.takes_tools:
            messages, tools = tool_calls.spell_out_tools(messages, tools, self.tool_format), None
        options = conversation.model_dump(include={"reasoning_effort"}, exclude_none=True)
        options |= conversation.chat_template_kwargs
        if continues := conversation.continue_final_message:
            messages[-1]["content"] += END_OF_FINAL_MESSAGE
        if self.pictures:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        if not continues:
            return template.render(messages, tools, options, add_generation_prompt=conversation.add_generation_prompt)
        return template.render(messages, tools, options, add_generation_prompt=False).rsplit(END_OF_FINAL_MESSAGE, 1)[0]

    def encode(self, text: str, param: str, limit: int, *, add_special_tokens: bool) -> list[int]:
        self._check_length(text, param, limit)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _check_length(self, text: str, param: str, limit: int) -> None:
        """Text that could not possibly fit in `limit` tokens is refused without being tokenised."""
        if len(text) > limit * self.tokenizer.longest_token_chars:
            problem = f"{param} has {len(text):,} characters, far more than the limit of {limit:,} tokens"
            raise BadRequest(problem, param=param, code="context_length_exceeded")

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocab_size:
                raise BadRequest(
                    f"{param} has the token id {token}; ids run from 0 to {self.vocab_size - 1}", param=param
                )

    def _with_pictures(self, pictures: Pictures, conversation: Conversation, text: str) -> Prompt:
        shown = pictures.show([picture.url for message in conversation.messages for picture in message.pictures])
        first, *afters = text.split(PLACE)
        if len(afters) != len(shown):
            problem = f"messages has {len(shown)} pictures, but the chat template wrote {PLACE} {len(afters)} times"
            raise BadRequest(problem, param="messages")
        text = first + "".join(picture.text + after for picture, after in zip(shown, afters, strict=True))
        tokens, media, stop = self.tokenizer.encode(text, add_special_tokens=False), [], 0
        for picture in shown:
            for part in range(picture.text.count(PLACE) // pictures.tile_tokens):
                start = tokens.index(self.tokenizer.added[PLACE], stop)
                stop = start + pictures.tile_tokens
                media.append(pb.Medium(digest=picture.digest, part=part, start=start, stop=stop))
        files: dict[bytes, bytes | memoryview] = {picture.digest: picture.data for picture in shown}
        latest = {picture.digest for picture in shown[len(shown) - len(conversation.messages[-1].pictures) :]}
        return Prompt(tokens, self.tokenizer, [], text, conversation, media, files, latest)

    def _content(self, message: Message) -> str:
        """With `PLACE` for each picture. Where the text itself has that, it is broken up so that it stays text."""
        parts = [message.content] if isinstance(message.content, str) else message.content
        if self.pictures:
            return "".join(part.replace(PLACE, BROKEN_PLACE) if isinstance(part, str) else PLACE for part in parts)
        if message.pictures:
            raise BadRequest("messages has an image, and this model takes only text", param="messages")
        return message.text

    def _for_template(self, message: Message) -> Json:
        spell_id = tool_calls.short_id if self.tool_format.short_ids else str
        role = "system" if message.role == "developer" else message.role
        fields: Json = {"role": role, "content": self._content(message)}
        if message.name is not None:
            fields["name"] = message.name
        if message.reasoning_content is not None:
            fields["reasoning_content"] = message.reasoning_content
        if message.tool_call_id is not None:
            fields["tool_call_id"] = spell_id(message.tool_call_id)
        if message.tool_calls:
            fields["tool_calls"] = [
                {
                    "id": spell_id(call.id),
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": _parsed(call.function.arguments)},
                }
                for call in message.tool_calls
            ]
        return fields


def _as_parts(content: str) -> list[Json]:
    """The templates of models that see take content as a list."""
    pieces = list(filter(None, re.split(f"({PLACE})", content))) or [""]
    return [{"type": "image"} if piece == PLACE else {"type": "text", "text": piece} for piece in pieces]


def _parsed(arguments: Any) -> Any:
    """Templates expect an object. Arguments that `max_tokens` cut short stay text, so the conversation can go on."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
