"""experiment=llm on real language models, and on a generated one of 2 GB.

../shared/llm/export.py writes SmolLM2 into the folder of the public models. The tokens and the
scorer are those of ../shared/llm.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from benchmarks import command
from benchmarks.corpus import SHARED, public
from benchmarks.generated_language import Transformer
from benchmarks.peer import peer
from benchmarks.processes import Measured, ours
from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.language.interface import interface_of
from pipeline.util.workers import cores

Rows = Iterator[list[str]]
TOKENS = SHARED / "llm"
BUDGETS = 92_000_000, 78_000_000
PEER = "litert-quantizer, blocks of 32"
LARGE = Transformer(layers=23, width=896, hidden=4864, head=896, vocabulary=151_936, length=128)
COSTS = "Run, s", "Bare prefill, s", "Ratio", "Peak memory, MB"


@cache
def quantized(folder: Path, model: Path, data: tuple[str, ...], size: int | None) -> Measured:
    budget = f"solver.max_bytes={size or 'null'}"
    return ours(folder, "experiment=llm", f"model.path={model}", *data, budget)


@cache
def by_the_peer(folder: Path, model: Path) -> Path:
    return peer(folder, "dynamic_wi4b32_afp32", model).directory / "model.tflite"


def smollm2_at(folder: Path, size: int) -> Measured:
    data = (f"data.path={TOKENS / 'calibration.npy'}",)
    return quantized(folder, public("smollm2*.tflite"), data, size)


def costs(run: Measured, model: Path, samples: int) -> list[str]:
    """A bare prefill is taken as the best of five calls on one thread, shared among the cores."""
    source = read_model(model)
    entry = interface_of(source).prefill
    fed, seconds = entry.feed(np.arange(entry.length)), []
    call = Session(source.calling(entry.graph)).repeater([fed[t] for t in entry.graph.inputs])
    for _ in range(5):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    bare = min(seconds) * samples / cores()
    return [
        f"{run.seconds:.0f}",
        f"{bare:.1f}",
        f"{run.seconds / bare:.1f}",
        megabytes(run.peak_bytes),
    ]


def megabytes(size: int) -> str:
    return f"{size / 1e6:.1f}" if size < 1e9 else f"{size / 1e6:.0f}"


def scored(folder: Path, model: Path, result: Path, *data: str) -> list[str]:
    keys = "job=evaluate", f"model.path={model}", f"job.quantized_path={result}", *data
    error = ours(folder, *keys).result["error"]
    perplexity = f"{error['perplexity']:.2f} ({error['perplexity_float']:.2f})"
    return [
        megabytes(result.stat().st_size),
        f"{error['kl']:.3f}",
        f"{error['agreement']:.0%}",
        perplexity,
    ]


def as_text(folder: Path, name: str, tokenizer: Path) -> tuple[str, ...]:
    """The keys for one of the sets of tokens, or for Python's reference manual, as text."""
    if name == "manual":
        text = "\n".join(dict.fromkeys(topics.values()))
    else:
        decoder = Tokenizer.from_file(str(public("smollm2.json"))).compile()
        text = "\n".join(decoder.decode(row.tolist()) for row in np.load(TOKENS / f"{name}.npy"))
    (path := folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return f"data.path={path}", f"data.tokenizer={tokenizer}"


def smollm2(folder: Path) -> Rows:
    """SmolLM2-135M-Instruct on WikiText-2, by ../shared/llm/score.py"""
    yield ["Budget", "MB", "KL", "Agreement", "Perplexity", "Decode", "Prefill", *COSTS]
    model, runs = public("smollm2*.tflite"), [smollm2_at(folder, size) for size in BUDGETS]
    scorer = sys.executable, TOKENS / "score.py", model, *(run.model for run in runs)
    real, *rows = map(json.loads, subprocess.check_output(scorer, text=True).splitlines())
    for size, run, row in zip(BUDGETS, runs, rows, strict=True):
        figures = f"{row['kl']:.3f}", f"{row['agreement']:.0%}", f"{row['perplexity']:.2f}"
        speedups = (f"{real[key] / row[key]:.1f}" for key in ("decode_ms", "prefill_ms"))
        yield [f"{size:,}", megabytes(row["bytes"]), *figures, *speedups, *costs(run, model, 128)]


def other_text(folder: Path) -> Rows:
    """Those results on Python's reference manual, by job=evaluate"""
    yield ["Weights", "MB", "KL", "Agreement", "Perplexity (float)"]
    model, data = public("smollm2*.tflite"), as_text(folder, "manual", public("smollm2.json"))
    results = {f"Ours at {size:,}": smollm2_at(folder, size).model for size in BUDGETS}
    for name, result in (results | {PEER: by_the_peer(folder, model)}).items():
        yield [name, *scored(folder, model, result, *data, "data.count=32")]


def distilgpt2(folder: Path) -> Rows:
    """distilgpt2, from ids to logits, calibrated on WikiText-2 as text, by job=evaluate"""
    yield ["Weights", "Text", "MB", "KL", "Agreement", "Perplexity (float)"]
    model, tokenizer = public("distilgpt2.tflite"), public("distilgpt2.json")
    data, theirs = as_text(folder, "calibration", tokenizer), by_the_peer(folder, model)
    results = {
        "Ours, without a budget": quantized(folder, model, data, None).model,
        "Ours, within the peer's size": quantized(folder, model, data, theirs.stat().st_size).model,
        PEER: theirs,
    }
    for name, result in results.items():
        for text in ("test", "manual"):
            keys = *as_text(folder, text, tokenizer), "data.count=32"
            yield [name, text, *scored(folder, model, result, *keys)]


def large(folder: Path) -> Rows:
    """A model with generated weights and the widths of Qwen2.5-0.5B, on 128 samples"""
    yield ["Source, MB", "Result, MB", *COSTS]
    write_model(LARGE.with_cache(), model := folder / "large.tflite")
    np.save(tokens := folder / "large.npy", LARGE.texts(128))
    run = quantized(folder, model, (f"data.path={tokens}",), None)
    yield [*(megabytes(x.stat().st_size) for x in (model, run.model)), *costs(run, model, 128)]


if __name__ == "__main__":
    command.run(__doc__, smollm2, other_text, distilgpt2, large)
