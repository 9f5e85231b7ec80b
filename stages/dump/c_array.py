"""The model as C sources, for firmware that has no file system.

model_data.[ch] has the array and the grids of the inputs and outputs. A target with a firmware form
adds the arena's size, the op resolver in model_ops.h, and a test in model_test.h.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import Array, Graph, Tensor
from pipeline.graph.arithmetic import round_onto
from pipeline.targets.runtime import Firmware, zeros_for
from pipeline.util.files import replacing
from stages.dump.c_text import array, described, identifier, number
from stages.dump.written import Written

# The weights are aligned to this within the file, and LiteRT for Microcontrollers reads in place.
ALIGNMENT = 16
_BYTES_A_LINE = 16
_BYTES_A_PIECE = 2**20
_TEST_CANDIDATES = 8
_SPELLED = np.array([b" 0x%02x," % byte for byte in range(256)])

_HEADER = """\
/* Written by circle-quant. */
#ifndef {guard}
#define {guard}

{body}

#endif
"""
_DECLARATIONS = """\
#ifdef __cplusplus
extern "C" {{
#endif

extern const unsigned char {name}[{size}];
extern const unsigned long {name}_len;

#ifdef __cplusplus
}}
#endif"""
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
{section}const unsigned char {name}[{size}] = {{
"""
_RESOLVER = """\
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

using {name}_resolver = tflite::MicroMutableOpResolver<{count}>;

inline TfLiteStatus {name}_add_ops({name}_resolver& resolver) {{
{calls}  return kTfLiteOk;
}}"""


def write(written: Written) -> None:
    """Write the sources. The array lacks appended files, which no runtime reads."""
    config, firmware, graph = written.config, written.firmware, written.result.main
    name = config.c_symbol or identifier(written.source_path.stem)
    content = firmware.content if firmware else serialize(written.result)

    def header(file: str, suffix: str, *parts: str) -> None:
        text = _HEADER.format(guard=f"{name.upper()}{suffix}_H", body="\n\n".join(parts))
        written.run.write(file, text)

    _write_array(written.run.directory / "model_data.c", name, config.c_section, content)
    declarations = _DECLARATIONS.format(name=name, size=len(content))
    header("model_data.h", "", declarations, *_macros(name.upper(), graph, firmware))
    if firmware:
        calls = "".join(f"  TF_LITE_ENSURE_STATUS(resolver.{x}());\n" for x in firmware.kernels)
        count = max(len(firmware.kernels), 1)
        header("model_ops.h", "_OPS", _RESOLVER.format(name=name, count=count, calls=calls))
        header("model_test.h", "_TEST", *_test(name, written))


def _write_array(path: Path, name: str, section: str | None, content: bytes) -> None:
    placed = f'__attribute__((section("{section}")))\n' if section else ""
    opening = _OPENING.format(name=name, size=len(content), alignment=ALIGNMENT, section=placed)
    values = np.frombuffer(content, np.uint8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(opening.encode())
        for start in range(0, len(values), _BYTES_A_PIECE):
            text = _SPELLED[values[start : start + _BYTES_A_PIECE]].tobytes()
            width = _BYTES_A_LINE * _SPELLED.itemsize
            file.writelines(text[at : at + width] + b"\n" for at in range(0, len(text), width))
        file.write(b"};\n")


def _macros(prefix: str, graph: Graph, firmware: Firmware | None) -> Iterator[str]:
    if firmware:
        origin = "An estimate" if firmware.arena_is_estimate else "The least that loads"
        yield (
            f"/* {origin}, for TFLM's reference kernels on a 64-bit host. Align it to {ALIGNMENT}."
            "\n   Other kernels may need more: check arena_used_bytes() on the device. */\n"
            f"#define {prefix}_ARENA_BYTES {firmware.arena_bytes}"
        )
    yield "/* A real value is (integer - ZERO_POINT) * SCALE. */"
    for side, tensors in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
        for index, tensor in enumerate(tensors):
            values = {"BYTES": str(tensor.bytes)}
            if (grid := tensor.grid) and tensor.is_quantized:
                values["SCALE"] = number(float(grid.scale[0]))
                values["ZERO_POINT"] = f"({grid.zero_point[0]})"
            lines = (f"#define {prefix}_{side}_{index}_{key} {x}" for key, x in values.items())
            yield "\n".join([described(tensor), *lines])


def _test(name: str, written: Written) -> Iterator[str]:
    """One sample in the model's types, and what the target's runtime makes of it.

    Saturated outputs would hide a fault, so of a few samples it is that with the most varied ones.
    """
    graph, samples, runtime = written.result.main, written.data.scoring, written.target.runtime
    session = runtime.load(written.result)
    runs = [
        (x, session.run(x))
        for x in (samples.spread(_TEST_CANDIDATES) if samples else [zeros_for(graph)])
    ]
    sample, outputs = max(runs, key=lambda run: sum(len(np.unique(values)) for values in run[1]))
    yield "#include <math.h>\n#include <stdint.h>"
    yield f"/* The outputs are those of the first run, on {runtime.name}. */"
    for index, (tensor, values) in enumerate(zip(graph.inputs, sample, strict=True)):
        given = round_onto(values, tensor.grid) if tensor.grid and tensor.is_quantized else values
        yield array(f"{name}_test_input_{index}", given)
    for index, (tensor, values) in enumerate(zip(graph.outputs, outputs, strict=True)):
        yield array(f"{name}_test_output_{index}", _integers(tensor, values))


def _integers(tensor: Tensor, real: Array) -> Array:
    """Undo the session's conversion. `round_onto` would not give int16's lowest value."""
    if not (tensor.grid and tensor.is_quantized):
        return real
    steps: Array = np.rint(real / tensor.grid.scale[0]) + tensor.grid.zero_point[0]
    return steps.astype(tensor.dtype.numpy)
