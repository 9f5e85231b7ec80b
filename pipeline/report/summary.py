"""Words the few lines that end a run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.errors import some
from pipeline.run.context import Run
from pipeline.util.names import short_name, with_short_names

# Past this many characters, operators are counted instead of named.
_LONGEST_LIST = 200


def error_rows(error: Mapping[str, Any], samples: str) -> dict[str, str]:
    """Word the `error` of a result.json, by label. `samples` follows the number of samples."""
    if "kl" in error:
        return {
            "error": f"KL divergence {error['kl']:.4f} ± {error['kl_standard_error']:.4f}, over "
            f"{error['tokens']:,} tokens of {error['samples']} {samples}",
            "tokens": f"agreement {error['agreement']:.1%}, perplexity {error['perplexity']:.2f} "
            f"(float {error['perplexity_float']:.2f})",
        }
    rows = {
        "error": f"MAE {error['mae']:.4g}, SQNR {error['worst_output_sqnr_db']:.1f} dB on the "
        f"worst output, over {error['samples']} {samples}"
    }
    if "top1" in error:
        rows["top-1"] = f"{error['top1']:.1%} (float {error['top1_float']:.1%})"
    return rows


def task_rows(task: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Word the `task` of a result.json, by label."""
    texts = [
        f"{short_name(entry['output'])!r} as {entry['kind']}"
        + (f", fed back to {entry['fed_to']!r}" if "fed_to" in entry else "")
        for entry in task
    ]
    return {"judged": some(texts, 4)} if texts else {}


def time_rows(latency: Mapping[str, Any] | None) -> dict[str, str]:
    """Word the `latency` of a result.json, by label."""
    if not latency:
        return {}
    if "prefill_ms" in latency:
        calls = (f"{key[:-3]} {ms:.3g} ms" for key, ms in latency.items() if key.endswith("_ms"))
        return {"time": f"{', '.join(calls)}, on one thread here"}
    text = (
        f"{latency['ms']:.3g} ms on one thread here (float {latency['float_ms']:.3g} ms), "
        f"{latency['speedup']:.2f} times as fast"
    )
    left = latency["undelegated"]
    return {"time": text + f"; not on XNNPACK: {named(left)}" * bool(left)}


def device_rows(record: Mapping[str, Any]) -> dict[str, str]:
    """Word what a result takes of a microcontroller, by label."""
    rows, cost = {}, record["cost"]
    if "cycles" in cost:
        rows["npu"] = (
            f"{cost['cycles']:,} cycles and {cost['sram_bytes']:,} bytes of SRAM, estimated by Vela"
        )
    if firmware := record.get("firmware"):
        rows["device"] = (
            f"{firmware['file']} has {firmware['bytes']:,} bytes, and needs an arena of "
            f"{firmware['arena_bytes']:,} bytes" + " (an estimate)" * firmware["arena_is_estimate"]
        )
    return rows


def named(operators: Sequence[str]) -> str:
    """List operators, given as `repr` spells them, or count them by type if that is long."""
    counts = Counter(text.split()[0] for text in operators)
    operators = list(map(with_short_names, operators))
    short = sum(map(len, operators)) <= _LONGEST_LIST
    return some(operators if short else (f"{count} {kind}" for kind, count in counts.items()))


def labelled(rows: Iterable[tuple[str, object]]) -> str:
    return "\n".join(f"{label:<7}{text}" for label, text in rows)


def summary(run: Run) -> str:
    record = run.record
    if "model" not in record:
        return ""
    model, cost = record["model"], record["cost"]
    rows = {"target": f"{record['target']}, for {record['runtimes']}"}
    if error := record.get("error"):
        rows |= error_rows(error, f"{error['split']} samples")
    else:
        rows["error"] = "not measured: the run had no samples"
    if (expected := record.get("solver", {}).get("expected_sqnr_db")) is not None:
        rows["error"] += f"; expect {expected:.1f} dB on new data"
    rows |= task_rows(record.get("task", ())) | time_rows(record.get("latency"))
    share = model["bytes"] / record["source"]["bytes"]
    rows["size"] = (
        f"{model['bytes']:,} bytes ({share:.0%} of the source), "
        f"{cost['activation_bytes']:,} bytes of activations at the peak"
    )
    if weights := record.get("solver", {}).get("weights"):
        rows["modes"] = ", ".join(f"{count} {mode}" for mode, count in weights.items())
    else:
        rows["wide"] = (
            f"{cost['wide_mac_share']:.1%} of the multiply-accumulates, "
            f"{cost['wide_activation_share']:.1%} of the activations"
        )
    rows |= device_rows(record)
    lines = [*rows.items(), *(("note", note) for note in run.notes)]
    lines.append(("model", f"{run.directory / model['file']} ({record['seconds']:.1f} s)"))
    return labelled(lines)
