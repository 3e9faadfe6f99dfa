"""What a message says: text, or text and pictures in turn. Each API has its own spelling of a picture."""

import reprlib
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

TEXT_TYPES = "text", "input_text", "output_text", "reasoning_text", "refusal"


@dataclass(frozen=True)
class Picture:
    url: str


Parts = str | list[str | Picture]


def text_of(content: Parts) -> str:
    return content if isinstance(content, str) else "\n".join(part for part in content if isinstance(part, str))


def _read(content: Any) -> Parts:
    """Parts that are all text are joined by newlines."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("should be text, or a list of parts")
    parts = list(map(_read_part, content))
    return parts if Picture in map(type, parts) else text_of(parts)


def _read_part(part: Any) -> str | Picture:
    match part:
        case str() | Picture():
            return part
        case {"type": kind, "text": str(text)} | {"type": kind, "refusal": str(text)} if kind in TEXT_TYPES:
            return text
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
            return Picture(url)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return Picture(url)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return Picture(f"data:;base64,{data}")
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise ValueError(f"a part of type {reprlib.repr(kind)} cannot be read; send text, or an image_url with its url")


def _write(content: Parts) -> Any:
    """Pictures are only named, since their files travel apart."""
    if isinstance(content, str):
        return content
    return [part if isinstance(part, str) else {"picture": sha256(part.url.encode()).hexdigest()} for part in content]


Content = Annotated[Parts, PlainValidator(_read), PlainSerializer(_write)]
