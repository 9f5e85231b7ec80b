"""Finds how a language model is called: its signatures, and what each of their inputs is."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.config.language import LANGUAGE
from pipeline.errors import UserError, some
from pipeline.graph import Array, Graph, Model, Operator, Tensor, Trait

_FORMS = (
    "experiment=llm takes litert-torch's exports with prefill and decode signatures, or a model "
    "from token ids [1, length] to logits [1, length, vocabulary]."
)
# What a mask adds to the scores of the tokens that are hidden.
_HIDDEN = -1e9


class Role(Enum):
    tokens = auto()
    positions = auto()
    mask = auto()


@dataclass(frozen=True)
class Entry:
    """An entry graph that reads `length` tokens in a call."""

    name: str
    graph: Graph
    roles: Mapping[Tensor, Role]
    """What each input is, apart from the caches."""
    length: int
    vocabulary: int
    caches: Mapping[str, tuple[Tensor, Tensor]]
    """By name, the input and the output of each part of the KV cache."""
    logits: Tensor | None

    @cached_property
    def _empty_caches(self) -> dict[Tensor, Array]:
        inputs = (tensor for tensor, _ in self.caches.values())
        return {t: np.broadcast_to(np.zeros((), _fed_as(t)), t.shape) for t in inputs}

    def feed(self, tokens: Array, start: int = 0) -> dict[Tensor, Array]:
        """The inputs for tokens from position `start` on, padded with zeros. Caches are empty."""
        positions, values = start + np.arange(self.length), dict(self._empty_caches)
        for tensor, role in self.roles.items():
            dtype = _fed_as(tensor)
            if role is Role.mask and len(tensor.shape) > 2:
                keys = self.length if tensor.is_dynamic else tensor.shape[-1]
                seen = np.arange(keys) <= positions[:, None]
                mask = np.where(seen, 0, _HIDDEN) if dtype.kind == "f" else seen
                values[tensor] = np.broadcast_to(mask.astype(dtype), tensor.shape[:-2] + seen.shape)
            else:
                padded = np.pad(tokens, (0, self.length - len(tokens)))
                row = {Role.tokens: padded, Role.positions: positions}.get(role, positions >= 0)
                values[tensor] = row.astype(dtype).reshape(*tensor.shape[:-1], -1)
        return values


@dataclass(frozen=True)
class Interface:
    """`prefill` reads a whole sample. `decode`, if the model has one, goes on a token at a time."""

    prefill: Entry
    decode: Entry | None


def has_kv_cache(model: Model) -> bool:
    """Whether a model has the signatures of litert-torch's generative exports."""
    keys = [signature.key for signature in model.signatures]
    return "decode" in keys and any(key.startswith("prefill") for key in keys)


def interface_of(model: Model, length: int | None = None) -> Interface:
    """Find the entries for samples of this many tokens, or raise a `UserError`."""
    length = length or LANGUAGE.usual_length
    if not has_kv_cache(model):
        if len(model.entries) > 1:
            names = some(signature.key for signature in model.signatures)
            raise UserError(f"The model has the signatures {names}. {_FORMS}")
        entry = _entry(model, next((x.key for x in model.signatures), ""), length)
        if not entry.logits or not (entry.logits.is_dynamic or _rows(entry.logits) == entry.length):
            outputs = some(model.main.outputs, 4)
            raise UserError(f"The model gives {outputs}, not logits for each token. {_FORMS}")
        return Interface(entry, None)
    keys = (x.key for x in model.signatures if re.fullmatch(r"prefill(_\d+)?", x.key))
    prefills = sorted((_entry(model, key, length) for key in keys), key=lambda x: x.length)
    decode = _entry(model, "decode", 1)
    if not prefills or decode.length != 1 or not decode.logits:
        raise UserError(f"The model has no plain prefill, or decodes no single token. {_FORMS}")
    prefill = next((entry for entry in prefills if entry.length >= length), prefills[-1])
    if prefill.caches.keys() != decode.caches.keys():
        raise UserError(f"{prefill.name} and decode do not share their KV cache. {_FORMS}")
    return Interface(prefill, decode)


def _fed_as(tensor: Tensor) -> np.dtype[Any]:
    """A session takes real values for a quantized input."""
    return np.dtype("f4") if tensor.is_quantized else tensor.dtype.numpy


def _rows(tensor: Tensor) -> int:
    return tensor.size // tensor.shape[-1]


def _entry(model: Model, key: str, length: int) -> Entry:
    signature = next((x for x in model.signatures if x.key == key), None)
    graph, where = model.graphs[signature.graph if signature else 0], key or "The model"
    inputs, outputs = ({t: t.name for t in side} for side in (graph.inputs, graph.outputs))
    if signature:
        inputs |= {graph.inputs[at]: name for name, at in signature.inputs.items()}
        outputs |= {graph.outputs[at]: name for name, at in signature.outputs.items()}
    made = {name: tensor for tensor, name in outputs.items()}
    caches = {name: (tensor, made[name]) for tensor, name in inputs.items() if name in made}
    lookups = [op for op in graph.operators if op.info.table is not None and _ids_from(graph, op)]
    if not lookups:
        raise UserError(f"{where} looks no input up in a table of embeddings. {_FORMS}")
    table = max(lookups, key=lambda op: op.weights.size)
    tokens, roles = _ids_from(graph, table)[0], {}
    for tensor, name in (pair for pair in inputs.items() if pair[1] not in caches):
        indexes = any(tensor in _ids_from(graph, op) for op in lookups)
        role = _role(tensor, name, tokens, indexes=indexes)
        if role is None:
            raise UserError(
                f"{where} has the input {name!r} ({tensor.dtype} {list(tensor.shape)}), which is "
                f"not its tokens, positions, mask or KV cache. {_FORMS}"
            )
        roles[tensor] = role
    if not tokens.shape or _rows(tokens) != 1:
        raise UserError(f"{where} takes tokens {list(tokens.shape)}, not one sequence. {_FORMS}")
    results = [t for t, name in outputs.items() if t.shape and name not in caches]
    logits = next(filter(_is_vocabulary(table), results), made.get("logits"))
    length = length if (tokens.shape_signature or (0,))[-1] < 0 else tokens.size
    return Entry(key, graph, roles, length, table.weights.shape[0], caches, logits)


def _is_vocabulary(lookup: Operator) -> Callable[[Tensor], bool]:
    return lambda tensor: tensor.shape[-1:] == lookup.weights.shape[:1]


def _role(tensor: Tensor, name: str, tokens: Tensor, *, indexes: bool) -> Role | None:
    beside_tokens = tensor.size == tokens.size and bool(tensor.shape)
    if tensor is tokens:
        return Role.tokens
    if beside_tokens and ("pos" in name or indexes) and "type" not in name:
        return Role.positions
    if "mask" in name and (beside_tokens or len(tensor.shape) > 2):
        return Role.mask
    # A traced call names its arguments by number. Beside the ids, one is the attention mask.
    return Role.mask if beside_tokens and name == "args_1" else None


def is_lookup(op: Operator) -> bool:
    """Whether an operator takes whole rows from a constant matrix."""
    plain = not (op.option("axis") or op.option("batchDims"))
    return op.info.table is not None and op.has_weights and plain and len(op.weights.shape) == 2


def ids_of(lookup: Operator) -> Tensor:
    return lookup.operands[1 - lookup.weights_index]


def _ids_from(graph: Graph, lookup: Operator) -> list[Tensor]:
    """The inputs whose whole numbers lead to a lookup's ids."""
    reached, pending = set(), [ids_of(lookup)]
    while pending:
        if (tensor := pending.pop()) not in reached and not tensor.is_float:
            reached.add(tensor)
            op = graph.producer.get(tensor)
            pending += op.operands if op and not op.has(Trait.READS_SHAPE) else ()
    return [tensor for tensor in graph.inputs if tensor in reached]
