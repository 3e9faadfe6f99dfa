"""JSON in, and JSON or server-sent events out."""

import base64
from typing import Any

import orjson
import pydantic_core
from aiohttp import web

from baton import worker_pb2 as pb
from baton.errors import ApiError, BadRequest, TooLarge
from orchestrator.text.template import Json

MAX_BODY_BYTES = 16 << 20
MAX_BODY_COMMAS = 1_100_000
"""Parsing holds the GIL for a time that grows with the number of values, and each value but one follows a comma."""
BASE64_SLICE_BYTES = 3 << 18

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


async def read_body(request: web.Request) -> bytes:
    too_large = TooLarge(f"the request body is larger than the limit of {MAX_BODY_BYTES:,} bytes")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError as error:
        raise BadRequest(f"the request body cannot be read: {error}") from None


def parse_body(body: bytes) -> Json:
    """The parser refuses nesting deeper than 200. It lets NaN by, so that the field that holds it can be named."""
    if len(body) > MAX_BODY_COMMAS and body.count(b",") > MAX_BODY_COMMAS:
        problem = f"the request body has more than the limit of {MAX_BODY_COMMAS:,} comma-separated values"
        raise BadRequest(problem, code="context_length_exceeded")
    try:
        fields = pydantic_core.from_json(body)
    except ValueError as error:
        raise BadRequest(f"the request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise BadRequest("the request body must be a JSON object")
    return fields


def json_response(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def event(data: Json, name: str = "") -> bytes:
    line = b"data: " + orjson.dumps(data) + b"\n\n"
    return f"event: {name}\n".encode() + line if name else line


def logits_field(scores: list[pb.Score]) -> Json:
    """A row for each token. It is encoded a slice at a time, so that other threads get their turns."""
    data = memoryview(b"".join([score.logits for score in scores]))
    slices = (base64.b64encode(data[at : at + BASE64_SLICE_BYTES]) for at in range(0, len(data), BASE64_SLICE_BYTES))
    shape = [len(scores), len(data) // 4 // (len(scores) or 1)]
    return {"shape": shape, "dtype": "float32", "data": orjson.Fragment(b"".join([b'"', *slices, b'"']))}


def error_type(error: ApiError) -> str:
    return ERROR_TYPES.get(error.status, "invalid_request_error")


def openai_error(error: ApiError) -> Json:
    return {"error": {"message": str(error), "type": error_type(error), "param": error.param, "code": error.code}}
