"""The ways in which people write one value."""

from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from baton.protocol import split_address


def _number(value: Any) -> Any:
    """YAML reads `1e9` as text, and `yes` as a boolean that would pass for 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def any_case(kind: Any, **aliases: str) -> BeforeValidator:
    spellings = {choice.lower(): choice for choice in get_args(kind)} | aliases
    return BeforeValidator(lambda value: spellings.get(value.lower(), value) if isinstance(value, str) else value)


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _address(url: str) -> str:
    address = url.removeprefix("http://").rstrip("/")
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < split_address(address)[1] < 65536:
        raise ValueError("should be host:port")
    return address


Number = BeforeValidator(_number)
Count = Annotated[int, Field(ge=0), Number]
Positive = Annotated[int, Field(ge=1), Number]
Amount = Annotated[float, Field(ge=0), Number]
Duration = Annotated[float, Field(gt=0), Number]
Names = Annotated[list[str], BeforeValidator(listed)]
Addresses = Annotated[list[Annotated[str, AfterValidator(_address)]], BeforeValidator(listed)]
