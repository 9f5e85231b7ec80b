"""The model as a C array, for firmware that has no file system."""

import re

import numpy as np

from pipeline.formats.flatbuffer.writer import serialize
from pipeline.util.files import replacing
from stages.dump.written import Written

# The weights are aligned to this within the file, and LiteRT for Microcontrollers reads in place.
ALIGNMENT = 16
_BYTES_A_LINE = 16
_BYTES_A_PIECE = 2**20
_SPELLED = np.array([b" 0x%02x," % byte for byte in range(256)])

_HEADER = """\
/* Written by circle-quant. */
#ifndef {guard}
#define {guard}

#ifdef __cplusplus
extern "C" {{
#endif

extern const unsigned char {name}[{size}];
extern const unsigned long {name}_len;

#ifdef __cplusplus
}}
#endif

#endif
"""
_OPENING = """\
/* Written by circle-quant. */
#include "model_data.h"

const unsigned long {name}_len = {size}UL;

#if defined(__GNUC__)
__attribute__((aligned({alignment})))
#elif defined(__cplusplus)
alignas({alignment})
#else
_Alignas({alignment})
#endif
const unsigned char {name}[{size}] = {{
"""


def identifier(stem: str) -> str:
    """Make a C name from a file's name. It is never a keyword or a reserved name."""
    return "_".join(["g", *re.findall("[a-z0-9]+", stem.lower()), "data"])


def write(written: Written) -> None:
    """Write the array and its header, without appended files, which no runtime reads."""
    run, content = written.run, np.frombuffer(serialize(written.result), np.uint8)
    name = identifier(written.source_path.stem)
    fields = {"name": name, "size": len(content), "alignment": ALIGNMENT}
    with replacing(run.directory / "model_data.c") as partial, partial.open("wb") as file:
        file.write(_OPENING.format(**fields).encode())
        for start in range(0, len(content), _BYTES_A_PIECE):
            text = _SPELLED[content[start : start + _BYTES_A_PIECE]].tobytes()
            width = _BYTES_A_LINE * _SPELLED.itemsize
            file.writelines(text[at : at + width] + b"\n" for at in range(0, len(text), width))
        file.write(b"};\n")
    guard = f"{name.upper()}_H"
    run.write("model_data.h", _HEADER.format(guard=guard, **fields))
