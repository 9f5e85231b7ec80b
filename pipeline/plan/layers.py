"""Settings for single layers: `quantize.layer_params`, and ONE's JSON form of them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, some, suggestion
from pipeline.graph import DType, Model, Operator
from pipeline.targets import Granularity, Precision, Target

# From the weakest to the strongest: a name overrides a pattern, which overrides a type.
SELECTORS = ("op_type", "pattern", "name", "names")
_KEYS = (*SELECTORS, "alternate", "dtype", "granularity", "weight_bits")
_FILE_KEYS = ("default_quantization_dtype", "default_granularity", "layers", "model_path")


@dataclass(frozen=True)
class LayerFile:
    """A layer config as ONE's tools read and write it."""

    dtype: DType | None = None
    granularity: Granularity | None = None
    layers: Sequence[Any] = ()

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
        content = _checked(content, _FILE_KEYS, str(path))
        dtype, granularity = (content.get(key) for key in _FILE_KEYS[:2])
        layers = content.get("layers") or []
        if not isinstance(layers, list):
            raise UserError(f"{path}: 'layers' must be a list.")
        return LayerFile(
            DType.parse(dtype, f"{path}: {_FILE_KEYS[0]}") if dtype else None,
            Granularity.parse(granularity, f"{path}: {_FILE_KEYS[1]}") if granularity else None,
            layers,
        )


def layer_config(default: Precision, layers: Mapping[str, Precision], model_path: str) -> str:
    """The text of a layer config, laid out as circle-mpqsolver does."""
    entries = [
        {"name": name, "dtype": str(precision.dtype), "granularity": str(precision.granularity)}
        | ({"weight_bits": min(precision.weights.bits, 8)} if _has_int4(default, precision) else {})
        for name, precision in layers.items()
    ]
    values = str(default.dtype), str(default.granularity), entries or None, model_path
    content = dict(zip(_FILE_KEYS, values, strict=True))
    return json.dumps(content, indent="\t", separators=(",", " : "), sort_keys=True)


def _has_int4(*precisions: Precision) -> bool:
    return any(precision.weights is DType.int4 for precision in precisions)


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"a key is repeated among {some(key for key, _ in pairs)}")
    return fields


def _checked(entry: Any, allowed: Sequence[str], where: str) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise UserError(f"{where} must be a mapping with the keys {', '.join(allowed)}.")
    fields = {str(key).strip().lower(): value for key, value in entry.items()}
    if unknown := fields.keys() - set(allowed):
        raise UserError(f"{where} has the unknown key {some(unknown)}. Use {', '.join(allowed)}.")
    return fields


def _strings(value: Any) -> list[str]:
    return [] if value is None else list(map(str, value if isinstance(value, list) else [value]))


def layers_by_name(model: Model) -> dict[str, list[Operator]]:
    """The operators that each name selects: a layer's own, and that of any of its outputs."""
    found: dict[str, list[Operator]] = {}
    for op in model.operators:
        for name in dict.fromkeys((op.layer, *(tensor.name for tensor in op.outputs))):
            found.setdefault(name, []).append(op)
    return found


def resolve_layers(
    entries: Iterable[Any], model: Model, target: Target, default: Precision
) -> dict[str, Precision]:
    """The precision of each layer that the entries select, by `Operator.layer`."""
    parsed = [_checked(e, _KEYS, f"Layer setting {i + 1}") for i, e in enumerate(entries)]
    if not parsed:
        return {}
    named = layers_by_name(model)
    settings = [(entry, _precision(entry, target, default)) for entry in parsed]
    pins: dict[str, Precision] = {}
    for key in SELECTORS[:2]:
        for entry, precision in settings:
            for text in _strings(entry.get(key)):
                pins |= dict.fromkeys((op.layer for op in _matching(key, text, model)), precision)
    by_name: dict[str, tuple[str, Precision]] = {}
    for name, precision in _present_names(settings, named):
        for op in named[name]:
            first, earlier = by_name.setdefault(op.layer, (name, precision))
            if earlier != precision:
                raise UserError(
                    f"The layer settings for {first!r} and {name!r} disagree, "
                    f"but both are outputs of {op}."
                )
    return pins | {layer: precision for layer, (_, precision) in by_name.items()}


def _precision(entry: Mapping[str, Any], target: Target, default: Precision) -> Precision:
    where = f"The layer setting {dict(entry)}"
    if all(entry.get(key) is None for key in (*SELECTORS, "alternate")):
        raise UserError(f"{where} selects nothing. Give it one of {', '.join(SELECTORS)}.")
    if not entry.keys() & {"dtype", "granularity", "weight_bits"}:
        raise UserError(f"{where} sets nothing. Give it dtype, granularity or weight_bits.")
    dtype = DType.parse(entry.get("dtype", default.dtype), where)
    granularity = default.granularity if dtype is default.dtype else None
    if "granularity" in entry:
        granularity = Granularity.parse(entry["granularity"], where)
    bits = 4 if dtype is default.dtype and _has_int4(default) else 8
    try:
        return target.precision(dtype, granularity, entry.get("weight_bits", bits))
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _matching(key: str, text: str, model: Model) -> list[Operator]:
    if key == "op_type":
        found = [op for op in model.operators if text.upper() in (op.code, op.label.upper())]
        hint = f"The model has {some(sorted({op.label for op in model.operators}), 30)}."
    else:
        try:
            found = [op for op in model.operators if re.search(text, op.layer)]
        except re.error as error:
            raise UserError(f"The pattern {text!r} is no regular expression: {error}.") from None
        hint = "job=operators lists the names."
    if not found:
        raise UserError(f"The layer setting {key}={text!r} matches no layer. {hint}")
    return found


def _present_names(
    settings: list[tuple[dict[str, Any], Precision]], named: Mapping[str, object]
) -> list[tuple[str, Precision]]:
    """The names that apply: with `alternate`, the one candidate set that the model has whole."""
    plain = [
        (name, precision)
        for entry, precision in settings
        for name in _strings(entry.get("name")) + _strings(entry.get("names"))
    ]
    alternates = []
    for entry, precision in settings:
        lists = entry.get("alternate") or {}
        if not isinstance(lists, Mapping):
            raise UserError("'alternate' must map labels to lists of layer names.")
        alternates += [[(name, precision) for name in _strings(x)] for x in lists.values()]
    if alternates:
        whole = [x for x in (plain, *alternates) if x and all(name in named for name, _ in x)]
        if len(whole) != 1:
            raise UserError(
                f"The model has {len(whole)} of the layer config's alternate name sets whole. "
                "Exactly one must be."
            )
        plain = whole[0]
    seen = set()
    for name, _ in plain:
        if name not in named:
            raise UserError(
                f"No layer is named {name!r}.{suggestion(name, named)} "
                "job=operators lists the names; inputs and constants are not layers."
            )
        if name in seen:
            raise UserError(f"The layer {name!r} has two settings. Remove one.")
        seen.add(name)
    return plain
