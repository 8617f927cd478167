"""Checksummed serialization of nested lists and dictionaries of numbers, arrays and masks."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from refseg.storage.files import write_atomically
from refseg.structures.masks import SoftMask


def write_record(file: Path, record: Any) -> None:
    """Atomically write a CRC-32, then a safetensors payload with the arrays and a JSON tree."""
    arrays: dict[str, Any] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, SoftMask):
            return {"$mask": [value.layout, np.frombuffer(value.packed, np.uint8), value.size]}
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {"$array": name}

    tree = np.frombuffer(json.dumps(record, default=encode_value).encode(), np.uint8)
    contents = save(arrays | {"tree": tree})
    write_atomically(file, zlib.crc32(contents).to_bytes(4) + contents)


def read_record(file: Path) -> Any:
    """Tuples are returned as lists. Raise `ValueError` if the file is corrupt."""
    stored = file.read_bytes()
    if not stored[4:] or zlib.crc32(stored[4:]).to_bytes(4) != stored[:4]:
        raise ValueError(f"{file} is corrupt: its checksum does not match")
    arrays = load(stored[4:])

    def decode_object(value: dict[str, Any]) -> Any:
        if "$mask" in value:
            layout, packed, size = value["$mask"]
            return SoftMask.from_packed(layout, packed.tobytes(), tuple(size))
        return arrays[value["$array"]] if "$array" in value else value

    return json.loads(arrays["tree"].tobytes(), object_hook=decode_object)
