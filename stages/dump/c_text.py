"""Spells names, numbers and arrays in C that is also C++."""

import math
import re

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import Array, Tensor

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t
    char16_t char32_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit
    export extern false float for friend goto if inline int long main mutable namespace new noexcept
    not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast struct switch template
    tflite this thread_local throw true try typedef typeid typename typeof typeof_unqual union
    unsigned using virtual void volatile wchar_t while xor xor_eq"""
_TYPES = {"float32": "float", "float64": "double", "bool": "uint8_t"}
_VALUES_A_LINE = 16


def identifier(stem: str) -> str:
    """Make a C name from a file's name. It is never a keyword or a reserved name."""
    return "_".join(["g", *re.findall("[a-z0-9]+", stem.lower()), "data"])


def check_names(symbol: str | None, section: str | None) -> None:
    """Refuse what would not stay one name in the source."""
    valid = symbol is None or re.fullmatch("[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", symbol)
    if not valid or symbol in _KEYWORDS.split():
        raise UserError(
            f"dump.c_symbol is {symbol!r}. Give a name that C and C++ leave free, such as "
            "kws_model: a letter, then letters, digits and single underscores between them."
        )
    if section is not None and not re.fullmatch(r"[A-Za-z_.][A-Za-z0-9_.]*", section):
        raise UserError(
            f"dump.c_section is {section!r}. Give a linker section, such as .rodata.model: "
            "letters, digits, dots and underscores."
        )


def described(tensor: Tensor) -> str:
    """A comment with a tensor's name, type and shape. Nothing in the name can end it."""
    name = re.sub(r"[^A-Za-z0-9_ .,:;/-]", "_", tensor.name)[:60]
    return f'/* "{name}": {tensor.dtype} {list(tensor.shape)} */'


def number(value: float | int) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if math.isfinite(value):
        return f"{np.format_float_scientific(np.float32(value), trim='0')}f"
    return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"


def array(name: str, values: Array) -> str:
    """Define a flat array. C has no empty ones, so one without values gets a zero."""
    texts = list(map(number, values.ravel().tolist())) or ["0"]
    starts = range(0, len(texts), _VALUES_A_LINE)
    lines = "".join(f"  {', '.join(texts[at : at + _VALUES_A_LINE])},\n" for at in starts)
    kind = _TYPES.get(values.dtype.name, f"{values.dtype.name}_t")
    return f"static const {kind} {name}[{len(texts)}] = {{\n{lines}}};"
