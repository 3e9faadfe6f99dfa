"""`GET /`: one page that needs nothing but this server. Its data comes from `/status`, which needs the admin key."""

import base64
import functools
import hashlib
from importlib.resources import files

from aiohttp import web


async def status_page(request: web.Request) -> web.Response:
    page, policy = _page()
    return web.Response(text=page, content_type="text/html", headers={"Content-Security-Policy": policy})


@functools.cache
def _page() -> tuple[str, str]:
    """With a policy under which only its own script and style run, whatever text ends up in it."""
    page = (files(__name__) / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    for tag, name in (("style", "page.css"), ("script", "page.js")):
        source = (files(__name__) / name).read_text("utf-8")
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
    return page, policy
