"""Reads a JSON file against a schema, with one-line errors that name the key."""

import json
import re
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from refseg.errors import InputError
from refseg.storage.input_files import translate_read_errors


def read_json[Value](file: Path, schema: type[Value], description: str) -> Value:
    """Raise `InputError` unless `file` matches `schema`. No type is coerced but int to float."""
    with translate_read_errors(file, description):
        try:
            return TypeAdapter(schema).validate_python(json.loads(file.read_bytes()), strict=True)
        except json.JSONDecodeError as error:
            keys = re.findall(r'"(\w+)"\s*:', error.doc[: error.pos])
            location = f"after the key {keys[-1]}" if keys else "before the first key"
            reason = f"its JSON is truncated or malformed {location} ({error})"
        except RecursionError:
            reason = "its JSON is nested too deeply"
        except ValidationError as error:
            first_error = error.errors()[0]
            key = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first_error["loc"])
            key = key.removeprefix(".") or "the top level"
            if first_error["type"] == "missing":
                reason = f"it lacks the key {key}"
            elif first_error["type"] == "model_type":
                reason = f"{key}: expected a JSON object"
            else:
                reason = f"{key}: {first_error['msg'].removeprefix('Value error, ')}"
    raise InputError(f"{file} is not {description}: {reason}.")
