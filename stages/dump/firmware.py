"""Writes the form in which a result goes into firmware, on the targets that have one."""

from pipeline.util.files import replacing, sha256
from stages.dump.written import Written


def write_firmware(written: Written) -> None:
    """Write the file, and add it to result.json with what the result takes of the device."""
    run = written.run
    run.record["cost"] |= written.target.runtime.footprint(written.result)
    if firmware := written.firmware:
        with replacing(path := run.directory / firmware.file) as partial:
            partial.write_bytes(firmware.content)
        run.record["firmware"] = {
            "file": firmware.file,
            "bytes": len(firmware.content),
            "sha256": sha256(path),
            "arena_bytes": firmware.arena_bytes,
            "arena_is_estimate": firmware.arena_is_estimate,
        }
