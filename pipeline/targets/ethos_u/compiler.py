"""Drives Vela's compiler, as the `vela` command does. It can crash, so this runs in a child."""

import math
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.formats.flatbuffer.schema import schema_of
from pipeline.formats.flatbuffer.tensors import decoded, listed
from pipeline.graph import DType, Format
from pipeline.targets.tflm.arena import METADATA


@dataclass(frozen=True)
class Settings:
    """The options of the `vela` command that have these names."""

    accelerator: str
    config: str | None
    """The text of the config file, or None for Vela's own."""
    system_config: str
    memory_mode: str
    optimise: str
    arena_cache_size: int | None


@dataclass(frozen=True)
class Compiled:
    """Vela's file, and its estimates for the operators that the NPU runs."""

    content: bytes
    cycles: int
    sram_bytes: int
    operator_cycles: dict[int, int]
    """By the operator's position in the given file. One that is fused into another has none."""
    operators: list[tuple[str, str]]
    """The label of each operator in Vela's file, and the name of its first output."""
    head_bytes: int
    """The part of the arena that Vela planned: the activations, and the NPU's scratch space."""


def architecture(settings: Settings) -> tuple[str, str, int]:
    """Check the settings. Return the NPU's name, its system's text and the limit on its memory."""
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH, ArchitectureFeatures

    own = Path(CONFIG_FILES_PATH, "Arm", "vela.ini")
    text = own.read_text(encoding="utf-8") if settings.config is None else settings.config
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "target.config")).write_text(text, encoding="utf-8")
        features = ArchitectureFeatures(
            [str(path)],
            settings.accelerator,
            settings.system_config,
            settings.memory_mode,
            ArchitectureFeatures.MAX_BLOCKDEP,
            False,
            settings.arena_cache_size,
        )
    system = (
        f"[architecture]\nmacs={features.num_macs_per_cycle}\ncores={features.ncores}\n[vela]\n"
        f"system_config_name={settings.system_config}\nmemory_mode_name={settings.memory_mode}\n"
    )
    name = f"Ethos{settings.accelerator.split('-')[1].upper()}"
    return name, system + text, features.arena_cache_size


def compiled(settings: Settings, content: bytes) -> Compiled:
    from ethosu import regor

    name, system, limit = architecture(settings)
    options = (
        "[compiler]\nenable_db=true\noutput_format=TFLite\ncop_format=COP1\n"
        f"[scheduler]\noptimize={settings.optimise}\narena_size_limit={limit}\n"
        "cpu_tensor_alignment=16\ntensor_allocator=HillClimb\n"
    )
    result = regor.compile(name, content, "TFLITE", system, options, True)
    positions = {row["id"]: int(row["ext_key"]) for row in _rows(result, "source")}
    cycles = Counter[int]()
    for row in _rows(result, "perf"):
        cycles[positions.get(row["source_id"], -1)] += int(row["op_cycles"])
    report = result.perf_report
    sram = sum(used.peakUsage for kind, used in report.memories.items() if kind.lower() == "sram")
    made = bytes(result.model)
    return Compiled(made, report.totalCycles, sram, dict(cycles), *_contents(made))


def _contents(content: bytes) -> tuple[list[tuple[str, str]], int]:
    """Read Vela's file. It is no `Model`, as the NPU reads tensors that nothing makes."""
    from ai_edge_litert import schema_py_generated as schema

    model, known = schema.ModelT.InitFromPackedBuf(content), schema_of(Format.tflite)
    names = {number: code for code, number in known.codes.items()}
    labels = [
        f"CUSTOM({code.customCode.decode()})"
        if code.customCode
        else names[max(code.builtinCode, code.deprecatedBuiltinCode)]
        for code in model.operatorCodes or ()
    ]
    operators = [
        (
            labels[op.opcodeIndex],
            decoded(graph.tensors[op.outputs[0]].name) if len(op.outputs) else "",
        )
        for graph in model.subgraphs
        for op in graph.operators or ()
    ]
    [plan] = (entry.buffer for entry in model.metadata if decoded(entry.name) == METADATA)
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    ends = (
        int(start)
        + math.prod(listed(t.shape)) * known.dtypes.get(t.type, DType.other).numpy.itemsize
        for start, t in zip(model.buffers[plan].data.view("<i4")[3:], tensors, strict=True)
        if start >= 0
    )
    return operators, max(ends, default=0)


def _rows(result: Any, name: str) -> list[dict[str, str]]:
    table = result.opt_database.tables.get(name)
    return [dict(zip(table.header, row, strict=True)) for row in table.data] if table else []
