"""Keeps track of which job of a sweep has which folder."""

from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.run.directory import claimed
from pipeline.run.ledger import DirectoryError, Ledger
from pipeline.run.record import UNFINISHED, read_record, write_failure
from pipeline.util.files import guarded


class JobFolders:
    """Any process can ask, as the answers are in the ledger of the sweep's directory."""

    def __init__(self, sweep: Path) -> None:
        self.ledger = Ledger(sweep)

    def take(self, folder: Path, number: int) -> None:
        """Give a job its folder, unless the sweep itself or another job has that."""
        if folder.resolve() != self.ledger.directory:
            self.ledger.add_run(folder, str(number))
        if self.ledger.runs().get(folder.resolve()) != str(number):
            raise DirectoryError(
                f"hydra.sweep.subdir gives this job the folder {folder}, which is taken. "
                "Put ${hydra.job.num} in it."
            )

    def of(self, number: int) -> Path | None:
        """Return the folder of a job that has begun."""
        return next((p for p, label in self.ledger.runs().items() if label == str(number)), None)

    def finished(self, number: int) -> Path | None:
        """Return the folder of a job that has ended."""
        with suppress(UserError):
            if (folder := self.of(number)) and read_record(folder, "").get("reason") != UNFINISHED:
                return folder
        return None

    def record_failure(self, number: int, reason: str) -> Path:
        """Write the result.json of a job that died or never began, and return its folder."""
        begun = self.of(number)
        folder = begun or self.ledger.directory / str(number)
        with suppress(DirectoryError, OSError):  # The job's row has the reason all the same.
            self.take(folder, number)
            with guarded(folder, Ledger(folder).admit) if begun else claimed(folder, ()):
                write_failure(folder, reason)
        return folder
