"""Decides which of a data set's named arrays feeds each input."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from pipeline.errors import UserError, some, suggestion
from pipeline.formats.datasets.inputs import Input, Inputs, Shape


def labels_key(keys: Iterable[str], inputs: Inputs) -> str | None:
    """Return the key of the labels, unless an input has that name."""
    taken = {name.casefold() for item in inputs for name in _names(item)}
    return next((key for key in keys if key.casefold() in {"labels", "label"} - taken), None)


def bind(shapes: Mapping[str, Shape], inputs: Inputs, where: str) -> list[str]:
    """Choose the key for each input, given the shape of one sample under each key."""
    labels = labels_key(shapes, inputs)
    shapes = {key: shape for key, shape in shapes.items() if key != labels}
    bound = by_name(shapes, inputs, where)
    if not any(key is not None for key in bound):
        bound = _by_shape(shapes, inputs)
        if None not in bound and len(shapes) > 1:
            pairs = (f"{key!r} feeds {item}" for key, item in zip(bound, inputs, strict=True))
            inputs.note(f"No name in {where} is an input's, so by their shapes {some(pairs)}.")
    if None in bound:
        missing = inputs[bound.index(None)]
        close = suggestion(missing.tensor.name, (key for key in shapes if key not in bound))
        held = some(f"{key!r} {list(shape)}" for key, shape in shapes.items()) or "no arrays"
        wanted = some(f"{item.tensor.name!r} {list(item.shape)}" for item in inputs)
        raise UserError(
            f"{where}: cannot tell which array is the model's {missing}. It holds {held}.{close} "
            f"Name the arrays after the inputs ({wanted}), or input_0, input_1... in that order."
        )
    if unused := [repr(key) for key in shapes if key not in bound]:
        inputs.note(f"{where} also holds {some(unused)}, which no input takes.")
    return [key for key in bound if key is not None]


def by_name(keys: Collection[str], inputs: Inputs, where: str) -> list[str | None]:
    """Choose each input's key by its own name, or else by input_0, input_1...

    The two are weighed as wholes, since Keras calls a model's first input `input_1`.
    """
    owners = Counter((item.graph, name) for item in inputs for name in set(_names(item)))
    own = [[name for name in _names(item) if owners[item.graph, name] == 1] for item in inputs]
    named = [_first(names, keys) for names in own]
    numbered = [_first([f"input_{i}"], keys) for i in range(len(inputs))]
    _share(numbered, inputs)
    if None not in named:
        if None not in numbered and set(numbered) & set(named) and set(numbered) != set(named):
            raise UserError(
                f"{where}: {some(map(repr, keys))} can be read as names or as positions of the "
                f"model's inputs. Keep only {some(map(repr, named))}."
            )
        return named
    if None not in numbered:
        return numbered
    pairs = zip(named, numbered, strict=True)
    return [name or (None if number in named else number) for name, number in pairs]


def _share(keys: list[str | None], inputs: Inputs) -> None:
    """Give an input without a key that of its namesake in an earlier signature."""
    known: dict[str, str] = {}
    for at, item in enumerate(inputs):
        aliases = [alias for _, alias in item.aliases]
        keys[at] = key = keys[at] or next((known[name] for name in aliases if name in known), None)
        if key:
            known = dict.fromkeys(aliases, key) | known


def _names(item: Input) -> list[str]:
    """List the names that an input goes by, the most specific first."""
    name = item.tensor.name
    qualified = [f"{key}/{own}" for key, alias in item.aliases for own in (alias, name)]
    plain = [name, *(alias for _, alias in item.aliases), name.removesuffix(":0")]
    return [*qualified, *filter(None, plain)]


def _first(names: list[str], keys: Collection[str]) -> str | None:
    return next((name for name in names if name in keys), None)


def _by_shape(shapes: Mapping[str, Shape], inputs: Inputs) -> list[str | None]:
    """Bind only what cannot be swapped: one array fits the input, and no other of its graph."""
    if len(shapes) == 1 and inputs.one_each:
        return [*shapes] * len(inputs)
    fitting = [[key for key, shape in shapes.items() if item.fits(shape)] for item in inputs]
    pairs = list(zip(inputs, fitting, strict=True))
    takers = Counter((item.graph, key) for item, keys in pairs for key in keys)
    return [
        keys[0] if len(keys) == 1 and takers[item.graph, keys[0]] == 1 else None
        for item, keys in pairs
    ]
