"""A client's view of any OpenAI server, for the commands that take `--url`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import orjson
from yarl import URL

from baton import keys
from baton.errors import BatonError
from baton_cli.terminal import plain, stage
from orchestrator.api.access import is_loopback

SILENCE_S = 600.0

Json = dict[str, Any]


class Server:
    def __init__(self, url: str, session: aiohttp.ClientSession, model: str) -> None:
        self.url = url
        self.model = model
        self._session = session

    async def stream_chat(self, request: Json) -> AsyncIterator[Json]:
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}} | request
        async with self.call("POST", "/v1/chat/completions", body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = orjson.loads(line[6:])
                    if "error" in chunk:
                        raise BatonError(f"{self.url} ended the answer: {_message(line[6:])}")
                    yield chunk

    async def get(self, path: str) -> Any:
        async with self.call("GET", path) as response:
            return await response.json()

    @contextlib.asynccontextmanager
    async def call(
        self, method: str, path: str, body: Json | None = None, silence_s: float | None = SILENCE_S
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=silence_s)
        data = None if body is None else aiohttp.BytesPayload(orjson.dumps(body), content_type="application/json")
        try:
            async with self._session.request(method, self.url + path, data=data, timeout=timeout) as response:
                if response.status != 200:
                    raise BatonError(f"{self.url}{path} answered {response.status}: {_message(await response.read())}")
                yield response
        except aiohttp.ClientError as error:
            raise BatonError(f"cannot talk to {self.url}: {error}") from None


@contextlib.asynccontextmanager
async def connect(url: str, model: str | None = None, key_variable: str = keys.API_KEY) -> AsyncIterator[Server]:
    """A key that was generated here is sent only to this machine. One in the environment is sent anywhere."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        local = is_loopback(URL(url).host or "")
    except ValueError as error:
        raise BatonError(f"{url} is not a URL: {error}") from None
    found = keys.known_keys(key_variable) if local else keys.given_keys(key_variable)
    headers = {"Authorization": f"Bearer {found[0]}"} if found else {}
    # Some servers close a kept connection just as the next request is sent on it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        server = Server(url, session, model or "")
        server.model = model or (await server.get("/v1/models"))["data"][0]["id"]
        yield server


def change(url: str, name: str, doing: str, **order: object) -> None:
    """Asks a Baton cluster for a change, and waits until it is made."""

    async def ask() -> str:
        async with (
            connect(url, key_variable=keys.ADMIN_KEY) as server,
            server.call("POST", f"/_control/{name}", order, silence_s=None) as response,
        ):
            return str((await response.json())["result"])

    with stage(doing):
        result = asyncio.run(ask())
    print(plain(result))


def text_of(chunk: Json, field: str = "content") -> str:
    return "".join(choice.get("delta", {}).get(field) or "" for choice in chunk.get("choices") or [])


def _message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body[:500].decode(errors="replace")
