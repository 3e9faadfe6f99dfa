"""Tells a cluster when an agent is done with a conversation, for code that uses the `openai` client.

with drop_kv_cache_scope(client):
    client.chat.completions.create(...)
"""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar, cast

log = logging.getLogger(__name__)

HINT_TIMEOUT_S = 5.0

Json = dict[str, Any]
Messages = Sequence[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_scopes: ContextVar[tuple["drop_kv_cache_scope", ...]] = ContextVar("baton_scopes", default=())


def opening(messages: Messages) -> Messages:
    """The leading system messages, and the first user message."""
    count = next((at for at, each in enumerate(messages) if each["role"] not in ("system", "developer")), len(messages))
    return messages[: count + any(each["role"] == "user" for each in messages[count : count + 1])]


@dataclass
class drop_kv_cache_scope:
    """On exit, each conversation that `client` carried on inside is truncated in the cluster's cache.

    Use it in `with` or `async with`, or as a decorator of a function of either kind. A conversation belongs to the
    innermost scope. A hint that fails is logged, and never raised.
    """

    client: Any
    messages_to_retain: Messages | Callable[[Messages], Messages] = opening
    """What to keep, or a function that picks it from a conversation's messages."""
    kv_cache_hint_enabled: bool = True
    _latest: dict[str, Json] = field(default_factory=dict, init=False, repr=False)

    def __enter__(self) -> Self:
        if self.kv_cache_hint_enabled:
            _watch(self.client)
        _scopes.set((*_scopes.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        for conversation in self._leave():
            with _never_raising():
                if inspect.iscoroutine(sending := self._send(conversation)):
                    sending.close()
                    raise TypeError("an async client needs `async with`")

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        for conversation in self._leave():
            with _never_raising():
                # A sync client sends on the thread. An async one only makes its coroutine there.
                if inspect.iscoroutine(sending := await asyncio.to_thread(self._send, conversation)):
                    await sending

    def __call__(self, function: Function) -> Function:
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with replace(self):
                return function(*args, **kwargs)

        async def scoped_async(*args: Any, **kwargs: Any) -> Any:
            async with replace(self):
                return await function(*args, **kwargs)

        return cast(
            Function, functools.wraps(function)(scoped_async if inspect.iscoroutinefunction(function) else scoped)
        )

    def note(self, request: Mapping[str, Any]) -> None:
        messages = [
            each if isinstance(each, Mapping) else each.model_dump(exclude_none=True) for each in request["messages"]
        ]
        extra = request.get("extra_body") or {}
        rendering = {name: extra[name] for name in ("cache_salt", "chat_template_kwargs") if name in extra}
        rendering |= {"model": request["model"], "tools": request.get("tools") or None}
        self._latest[repr((rendering, opening(messages)))] = rendering | {"messages": messages}

    def _leave(self) -> list[Json]:
        _scopes.set(tuple(scope for scope in _scopes.get() if scope is not self))
        conversations, self._latest = list(self._latest.values()), {}
        return conversations if self.kv_cache_hint_enabled else []

    def _send(self, conversation: Json) -> Any:
        retain = self.messages_to_retain
        body = conversation | {"messages_to_retain": retain(conversation["messages"]) if callable(retain) else retain}
        url = str(self.client.base_url).rstrip("/").removesuffix("/v1") + "/_control/kv_cache/truncate"
        return self.client.with_options(timeout=HINT_TIMEOUT_S, max_retries=0).post(url, cast_to=object, body=body)


def _watch(client: Any) -> None:
    """Makes the client's chat calls show themselves to the innermost scope that is open for it."""

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(**request: Any) -> Any:
            if scopes := [scope for scope in _scopes.get() if scope.client is client]:
                request["messages"] = list(request.get("messages", ()))
                with _never_raising():
                    scopes[-1].note(request)
            return method(**request)

        return call

    completions = client.chat.completions
    for name in {"create", "parse"} - vars(completions).keys():
        setattr(completions, name, watched(getattr(completions, name)))


@contextmanager
def _never_raising() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("the KV cache hint was not delivered: %s", error)
