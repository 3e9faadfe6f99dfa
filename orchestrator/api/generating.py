"""The routes that run the model."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from orchestrator.api import audio, messages, openai, responses
from orchestrator.api.inference import Inference


def handlers(inference: Inference) -> dict[str, Callable[[web.Request], Awaitable[web.StreamResponse]]]:
    return {
        "/v1/chat/completions": partial(inference.serve, openai.Chat),
        "/v1/completions": partial(inference.serve, openai.Completion),
        "/v1/responses": partial(inference.serve, responses.Response),
        "/v1/messages": partial(inference.serve, messages.Messages),
        "/v1/audio/transcriptions": partial(audio.serve, inference, "transcribe"),
        "/v1/audio/translations": partial(audio.serve, inference, "translate"),
    }
