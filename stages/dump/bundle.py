"""Writes model.litertlm, for a source that was one."""

from pathlib import Path

from pipeline.formats.bundle import SUFFIX, bundle_chunks, is_bundled
from pipeline.util.files import replacing, sha256
from stages.dump.written import Written


def write_bundle(written: Written, model: Path) -> None:
    """Put the file `model` in the source's place. The bundle is then the run's model."""
    run, result = written.run, written.result
    if result.bundle is None:
        return
    if not is_bundled(result):
        run.note(
            f"A {SUFFIX} bundle cannot hold a {result.format.value} model, so none was written."
        )
        return
    with replacing(run.directory / f"model{SUFFIX}") as scratch:
        with scratch.open("wb") as file:
            file.writelines(bundle_chunks(result.bundle, model, written.comparison.key))
        figures = {"bytes": scratch.stat().st_size, "sha256": sha256(scratch)}
    run.record["model"] = {"file": f"model{SUFFIX}", **figures}
