"""A model's chat template, rendered in a sandbox to the same text as transformers gives."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self

import jinja2
from jinja2 import ext, meta, nodes, parser, runtime, sandbox

from baton.checkpoint import Checkpoint
from baton.errors import BadRequest, ConfigError

Json = dict[str, Any]

LOOP_FIELDS = frozenset({"first", "last", "index", "index0"})


class Template(Protocol):
    source: str
    takes_tools: bool
    special_tokens: dict[str, str]

    def render(
        self, messages: list[Json], tools: list[Json] | None, options: Json, *, add_generation_prompt: bool
    ) -> str: ...


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag])
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template has an error on line {error.lineno}: {error.message}") from None
        self.source = source
        self.takes_tools = "tools" in meta.find_undeclared_variables(environment.parse(source))
        self.special_tokens = special_tokens

    @classmethod
    def load(cls, checkpoint: Checkpoint, path: str | None) -> Self | None:
        """From `path`, or else the model's own, if it has one."""
        settings = checkpoint.read_json("tokenizer_config.json")
        file = Path(path).expanduser() if path else checkpoint.folder / "chat_template.jinja"
        source = settings.get("chat_template") or checkpoint.read_json("chat_template.json").get("chat_template")
        if path or file.exists():
            try:
                source = file.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise ConfigError(f"cannot read the chat_template: {error}") from None
        if isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        return cls(source, checkpoint.special_tokens) if source else None

    def render(
        self, messages: list[Json], tools: list[Json] | None, options: Json, *, add_generation_prompt: bool
    ) -> str:
        own = {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(self.special_tokens | options | own)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise BadRequest(f"the model's chat template refused the messages: {error}", param="messages") from None


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Templates ask `loop` something for every message, and the general check is most of their time."""
        is_plain = type(obj) is runtime.LoopContext and attr in LOOP_FIELDS
        return is_plain or super().is_safe_attribute(obj, attr, value)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
