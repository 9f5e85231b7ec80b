"""Reads and writes the JSON file in which ONE's tools keep the settings of single layers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, some
from pipeline.graph import FLOAT, DType, Granularity, Mode

_FILE_KEYS = ("default_quantization_dtype", "default_granularity", "layers", "model_path")


@dataclass(frozen=True)
class LayerFile:
    """This holds the content of a layer config, as ONE's tools read and write it."""

    dtype: DType | None = None
    granularity: Granularity | None = None
    layers: Sequence[Any] = ()
    gates: bool = True
    """False in the file of a search without gates, to repeat its result. ONE ignores this key."""

    @staticmethod
    def read(path: Path) -> "LayerFile":
        try:
            content = json.loads(path.read_bytes(), object_pairs_hook=_fields)
        except OSError as error:
            raise UserError(
                f"Cannot read quantize.quant_config {path}: {error.strerror}."
            ) from error
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}.") from error
        content = checked_fields(content, (*_FILE_KEYS, "gates"), str(path))
        dtype, granularity = (content.get(key) for key in _FILE_KEYS[:2])
        layers = content.get("layers") or []
        if not isinstance(layers, list):
            raise UserError(f"{path}: 'layers' must be a list.")
        return LayerFile(
            DType.parse(dtype, f"{path}: {_FILE_KEYS[0]}") if dtype else None,
            Granularity.parse(granularity, f"{path}: {_FILE_KEYS[1]}") if granularity else None,
            layers,
            content.get("gates") is not False,
        )


def layer_config(
    default: Mode, layers: Mapping[str, Mode], model_path: str, *, gates: bool = True
) -> str:
    """Return the text of a layer config, laid out as circle-mpqsolver does."""
    entries = [
        {"name": name, "dtype": str(mode.activations), "granularity": str(mode.granularity)}
        | ({"weight_bits": min(mode.weights.bits, 8)} if has_int4(default, mode) else {})
        if (mode.is_integer and not mode.split) or mode == FLOAT
        else {"name": name, "dtype": mode.level}
        for name, mode in layers.items()
    ]
    dtype = str(default.activations) if default.is_integer else None
    values = dtype, str(default.granularity), entries or None, model_path
    content = dict(zip(_FILE_KEYS, values, strict=True)) | ({} if gates else {"gates": False})
    return json.dumps(content, indent="\t", separators=(",", " : "), sort_keys=True)


def has_int4(*modes: Mode) -> bool:
    return any(mode.weights.bits == 4 for mode in modes)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"a key is repeated among {some(key for key, _ in pairs)}")
    return fields


def checked_fields(entry: Any, allowed: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise UserError(f"{where} must be a mapping with the keys {', '.join(allowed)}.")
    fields = {str(key).strip().lower(): value for key, value in entry.items()}
    if unknown := fields.keys() - set(allowed):
        raise UserError(f"{where} has the unknown key {some(unknown)}. Use {', '.join(allowed)}.")
    return fields
