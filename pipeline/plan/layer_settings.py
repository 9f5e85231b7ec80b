"""Resolves `quantize.layer_params` and the entries of a layer config to a mode for each layer."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.errors import UserError, some, suggestion
from pipeline.formats.one.layer_config import checked_fields, has_int4
from pipeline.graph import DType, Granularity, Mode, Model, Operator
from pipeline.targets import Target

# From the weakest to the strongest: a name overrides a pattern, which overrides a type.
SELECTORS = ("op_type", "pattern", "name", "names")
_KEYS = (*SELECTORS, "alternate", "dtype", "granularity", "weight_bits")


def _strings(value: Any) -> list[str]:
    return [] if value is None else list(map(str, value if isinstance(value, list) else [value]))


def _originals(model: Model) -> list[Operator]:
    """The operators as the source has them, whatever rewrites have made of them since."""
    return list(dict.fromkeys(x for op in model.operators for x in op.originals or (op,)))


def layers_by_name(model: Model) -> dict[str, list[Operator]]:
    """The operators that each name selects: a layer's own, and that of any of its outputs."""
    named: dict[str, list[Operator]] = {}
    for op in _originals(model):
        for name in dict.fromkeys((op.layer, *(tensor.name for tensor in op.outputs))):
            named.setdefault(name, []).append(op)
    return named


def resolve_layers(
    entries: Iterable[Any], model: Model, target: Target, default: Mode
) -> dict[str, Mode]:
    """Return the mode of each layer that the entries select, by `Operator.layer`."""
    parsed = [checked_fields(e, _KEYS, f"Layer setting {i + 1}") for i, e in enumerate(entries)]
    if not parsed:
        return {}
    named = layers_by_name(model)
    settings = [(entry, _mode(entry, target, default)) for entry in parsed]
    pins: dict[str, Mode] = {}
    for key in SELECTORS[:2]:
        for entry, mode in settings:
            for text in _strings(entry.get(key)):
                pins |= dict.fromkeys((op.layer for op in _matching(key, text, model)), mode)
    by_name: dict[str, tuple[str, Mode]] = {}
    for name, mode in _present_names(settings, named):
        for op in named[name]:
            first, earlier = by_name.setdefault(op.layer, (name, mode))
            if earlier != mode:
                raise UserError(
                    f"The layer settings for {first!r} and {name!r} disagree, "
                    f"but both are outputs of {op}."
                )
    return pins | {layer: mode for layer, (_, mode) in by_name.items()}


def _mode(entry: Mapping[str, Any], target: Target, default: Mode) -> Mode:
    where = f"The layer setting {dict(entry)}"
    if all(entry.get(key) is None for key in (*SELECTORS, "alternate")):
        raise UserError(f"{where} selects nothing. Give it one of {', '.join(SELECTORS)}.")
    if not entry.keys() & {"dtype", "granularity", "weight_bits"}:
        raise UserError(f"{where} sets nothing. Give it dtype, granularity or weight_bits.")
    if mode := target.level(entry.get("dtype")):
        if entry.keys() & {"granularity", "weight_bits"}:
            raise UserError(f"{where}: dtype {mode} has its own granularity and weight_bits.")
        return mode
    if str(entry.get("dtype")).lower().startswith(("dynamic", "weights")):
        named = ", ".join(level for level in target.levels if isinstance(level, str))
        raise UserError(f"{where}: of these modes, target={target.name} has {named or 'none'}.")
    dtype = DType.parse(
        entry.get("dtype", default.activations if default.is_integer else target.narrow), where
    )
    granularity = default.granularity if dtype is default.activations else None
    if "granularity" in entry:
        granularity = Granularity.parse(entry["granularity"], where)
    bits = 4 if dtype is default.activations and has_int4(default) else 8
    # A solver's file gives every layer its weight_bits if the default has 4.
    listed = entry.get("weight_bits") == 8 and has_int4(default)
    if dtype is DType.float32 and "weight_bits" in entry and not listed:
        raise UserError(
            f"{where}: float32 takes no weight_bits. For float activations over integer weights, "
            "give the dtype dynamic4, dynamic8 or weights8, on target=litert."
        )
    try:
        return target.mode(dtype, granularity, entry.get("weight_bits", bits))
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def _matching(key: str, text: str, model: Model) -> list[Operator]:
    if key == "op_type":
        matched = [op for op in _originals(model) if text.upper() in (op.code, op.label.upper())]
        hint = f"The model has {some(sorted({op.label for op in _originals(model)}), 30)}."
    else:
        try:
            matched = [op for op in _originals(model) if re.search(text, op.layer)]
        except re.error as error:
            raise UserError(f"The pattern {text!r} is no regular expression: {error}.") from None
        hint = "job=operators lists the names."
    if not matched:
        raise UserError(f"The layer setting {key}={text!r} matches no layer. {hint}")
    return matched


def _present_names(
    settings: list[tuple[dict[str, Any], Mode]], named: Mapping[str, object]
) -> list[tuple[str, Mode]]:
    """The names that apply: with `alternate`, the one candidate set that the model has whole."""
    plain = [
        (name, mode)
        for entry, mode in settings
        for name in _strings(entry.get("name")) + _strings(entry.get("names"))
    ]
    alternates = []
    for entry, mode in settings:
        lists = entry.get("alternate") or {}
        if not isinstance(lists, Mapping):
            raise UserError("'alternate' must map labels to lists of layer names.")
        alternates += [[(name, mode) for name in _strings(x)] for x in lists.values()]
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
