"""From messages or text to the tokens that the model sees."""

import json
from collections.abc import Collection
from typing import Any

from baton.checkpoint import Checkpoint
from baton.config.schema import Config
from baton.errors import BadRequest
from orchestrator.schemas import Conversation, Message
from orchestrator.text import reasoning, tool_calls
from orchestrator.text.template import ChatTemplate, Json
from orchestrator.text.tokenizer import Tokenizer

END_OF_FINAL_MESSAGE = "\x00baton-continues-here\x00"


class Prompts:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.tokenizer = Tokenizer(checkpoint)
        self.vocab_size = checkpoint.vocab_size
        self._template = template = ChatTemplate.load(checkpoint, config.chat_template)
        self.tool_format = tool_calls.choose_format(config.tool_parser, template) if template else tool_calls.HERMES
        thinks = template is not None and reasoning.CLOSE in template.source
        self.reasons = thinks if config.reasoning_parser == "auto" else config.reasoning_parser == "think"

    def render(self, conversation: Conversation) -> str:
        if not (template := self._template):
            problem = "this model has no chat template; use /v1/completions, or set chat_template in the config"
            raise BadRequest(problem, param="messages")
        messages = [self._for_template(message) for message in conversation.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in conversation.tools] or None
        if not template.takes_tools:
            messages, tools = tool_calls.spell_out_tools(messages, tools, self.tool_format), None
        options = conversation.chat_template_kwargs
        if not conversation.continue_final_message:
            return template.render(messages, tools, options, add_generation_prompt=conversation.add_generation_prompt)
        messages[-1]["content"] += END_OF_FINAL_MESSAGE
        return template.render(messages, tools, options, add_generation_prompt=False).rsplit(END_OF_FINAL_MESSAGE, 1)[0]

    def encode(self, text: str, param: str, limit: int, *, add_special_tokens: bool) -> list[int]:
        """Text that could not possibly fit in `limit` tokens is refused without being tokenised."""
        if len(text) > limit * self.tokenizer.longest_token_chars:
            problem = f"{param} has {len(text):,} characters, far more than the limit of {limit:,} tokens"
            raise BadRequest(problem, param=param, code="context_length_exceeded")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self.vocab_size:
                raise BadRequest(
                    f"{param} has the token id {token}; ids run from 0 to {self.vocab_size - 1}", param=param
                )

    def _for_template(self, message: Message) -> Json:
        spell_id = tool_calls.short_id if self.tool_format.short_ids else str
        fields: Json = {"role": "system" if message.role == "developer" else message.role, "content": message.content}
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


def _parsed(arguments: Any) -> Any:
    """Templates expect an object. Arguments that `max_tokens` cut short stay text, so the conversation can go on."""
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments
