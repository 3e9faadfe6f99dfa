"""From a picture's URL to its file, and to the tokens that hold its place in a prompt."""

import base64
import threading
import urllib.request
from collections import OrderedDict
from hashlib import sha256
from http.client import HTTPException
from typing import NamedTuple
from urllib.parse import urlsplit

from baton.errors import BadRequest
from baton.pictures import Tiling, open_picture

PLACE = "<image>"
"""What the chat template writes for a picture, and the token that each of its embeddings replaces."""
EDGE = "<fake_token_around_image>"
MAX_PICTURES = 32
MAX_FETCHED_BYTES = 16 << 20
FETCH_TIMEOUT_S = 10
REMEMBERED_GRIDS = 4096


class Shown(NamedTuple):
    digest: bytes
    data: bytes
    text: str
    """What stands for it in the prompt: a run of `PLACE` for each tile."""


class Pictures:
    def __init__(self, tiling: Tiling, allowed_hosts: list[str]) -> None:
        self.tile_tokens = tiling.tile_tokens
        self._tiling = tiling
        self._allowed_hosts = {host.lower() for host in allowed_hosts}
        self._grids: OrderedDict[bytes, tuple[int, int]] = OrderedDict()  # So that later turns do not decode it again.
        self._decoding = threading.Lock()  # One at a time, since a small file can take hundreds of megabytes.
        self._opener = urllib.request.build_opener(_NoRedirects)

    def show(self, urls: list[str]) -> list[Shown]:
        if len(urls) > MAX_PICTURES:
            raise BadRequest(f"messages has {len(urls):,} pictures; the limit is {MAX_PICTURES}", param="messages")
        shown = []
        for index, url in enumerate(urls):
            try:
                shown.append(self._show(self._read(url)))
            except BadRequest as error:
                raise BadRequest(f"picture {index + 1} of messages cannot be used: {error}", param="messages") from None
        return shown

    def _show(self, data: bytes) -> Shown:
        digest = sha256(data).digest()
        if not (grid := self._grids.get(digest)):
            with self._decoding:
                grid = self._grids[digest] = self._tiling.grid(open_picture(data).size)
                if len(self._grids) > REMEMBERED_GRIDS:
                    self._grids.popitem(last=False)
        (columns, rows), tile = grid, PLACE * self.tile_tokens
        lines = ["".join(f"{EDGE}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) + "\n" for y in range(rows)]
        return Shown(digest, data, "".join(lines) + "\n" * bool(lines) + f"{EDGE}<global-img>{tile}{EDGE}")

    def _read(self, url: str) -> bytes:
        try:
            if url.startswith("data:"):
                return base64.b64decode(url.partition(",")[2] + "==")
            if (parts := urlsplit(url)).scheme not in ("http", "https") or parts.hostname not in self._allowed_hosts:
                raise BadRequest(
                    "send it as a base64 data: URL, or list its host in the config's allowed_media_domains"
                )
            with self._opener.open(url, timeout=FETCH_TIMEOUT_S) as response:
                data: bytes = response.read(MAX_FETCHED_BYTES + 1)
        except (ValueError, OSError, HTTPException) as error:
            raise BadRequest(f"its URL could not be read: {str(error)[:200]}") from None
        if len(data) > MAX_FETCHED_BYTES:
            raise BadRequest(f"it is larger than the limit of {MAX_FETCHED_BYTES:,} bytes")
        return data


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One could lead to a host that is not listed."""

    def redirect_request(self, *_: object) -> None:
        return None
