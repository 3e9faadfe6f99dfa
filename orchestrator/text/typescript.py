"""A tool's JSON schema as the TypeScript-like declaration that gpt-oss was trained on, odd indentation and all."""

import json
from typing import Any

from orchestrator.text.template import Json

SIMPLE_TYPES = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
INDENT = "    "


def declare(function: Json) -> str:
    comments = "".join(f"// {line}\n" for line in function.get("description", "").splitlines())
    parameters = f"_: {_type(function['parameters'], '')}" if "parameters" in function else ""
    return f"{comments}type {function['name']} = ({parameters}) => any;"


def _type(schema: Any, indent: str) -> str:
    match schema:
        case {"oneOf": list(options)} | {"anyOf": list(options)}:
            return " | ".join(_type(option, indent) for option in options)
        case {"type": list(kinds)}:
            return " | ".join(SIMPLE_TYPES.get(str(kind), str(kind)) for kind in kinds)
        case {"type": "string", "enum": list(values)} if values:
            return " | ".join(map(_spell, values))
        case {"type": "array"}:
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
        case {"type": "object"}:
            return _object(schema, indent)
        case {"type": str(kind)}:
            return SIMPLE_TYPES.get(kind, "any")
    return "any"


def _object(schema: Json, indent: str) -> str:
    lines = [f"{indent}// {schema['description']}", "{"] if "description" in schema else ["{"]
    properties, required = schema.get("properties"), schema.get("required")
    for name, each in properties.items() if isinstance(properties, dict) else ():
        notes = each if isinstance(each, dict) else {}
        lines += [f"{indent}// {notes['title']}", f"{indent}//"] if "title" in notes else []
        lines += [f"{indent}// {notes['description']}"] if "description" in notes else []
        optional = "" if isinstance(required, list) and name in required else "?"
        lines.append(f"{indent}{name}{optional}: {_type(each, indent + INDENT)},")
        if "default" in notes:
            lines[-1] += f" // default: {notes['default'] if 'enum' in notes else _spell(notes['default'])}"
    return "\n".join([*lines, f"{indent}}}"])


def _spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
