"""Stands between a sweeper and its launcher, so that no job can end the sweep."""

import multiprocessing
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, suppress
from io import StringIO
from multiprocessing.connection import Connection
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, filter_overrides
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from pipeline.cli.jobs import WORST, SweepTask
from pipeline.cli.threads import threads_for_each
from pipeline.compose.loader import CONFIG_FAULTS, explain
from pipeline.errors import UserError
from pipeline.report.sweep_table import Job
from pipeline.util.text import printable

Batch = Sequence[Sequence[str]]

_FAULTS = (*CONFIG_FAULTS, UserError, OSError)


class Supervisor(Launcher):
    """Launches jobs so that one that does not compose, or kills its process, is a failed row."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        assert isinstance(task_function, SweepTask)
        self.loader, self.task, self.config = hydra_context.config_loader, task_function, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    def launch(self, job_overrides: Batch, initial_job_idx: int) -> Sequence[JobReturn]:
        if self.config.hydra.launcher._target_.startswith("hydra_plugins."):
            start = self._parallel
        else:
            start = self._forked if sys.platform == "linux" else self._serial
        outcomes: list[JobReturn] = []
        jobs = list(enumerate(map(filter_overrides, job_overrides), initial_job_idx))
        try:
            for outcome in start(job_overrides, initial_job_idx):
                self.jobs.append(self._settled(outcome, *jobs[len(outcomes)]))
                outcomes.append(outcome)
        finally:  # A parallel launcher that is interrupted tells nothing of its finished jobs.
            for number, overrides in jobs[len(outcomes) :]:
                if folder := self.task.folders.finished(number):
                    self.jobs.append(Job(number, overrides, folder))
        return outcomes

    def _settled(self, outcome: JobReturn, number: int, overrides: Sequence[str]) -> Job:
        """Make a job's row. If it left no record, give the sweeper the worst value for it."""
        saved = outcome.hydra_cfg
        try:
            with redirect_stderr(StringIO()):  # Hydra would print the overrides first.
                _ = outcome.return_value
        except Exception as error:
            reason = _reason(error)
        else:
            assert saved is not None
            return Job(number, overrides, Path(saved.hydra.runtime.output_dir))
        print(printable(f"#{number} failed: {reason}"), flush=True)
        outcome.status, outcome.return_value = JobStatus.COMPLETED, WORST
        if saved:  # It was refused this directory.
            return Job(number, overrides, Path(saved.hydra.runtime.output_dir), reason)
        return Job(number, overrides, self.task.folders.record_failure(number, reason), reason)

    def _serial(self, batch: Batch, first: int) -> Iterator[JobReturn]:
        for number, overrides in enumerate(batch, first):
            try:
                yield from self.launcher.launch([overrides], number)
            except _FAULTS as error:
                yield _failed(overrides, _reason(error))

    def _forked(self, batch: Batch, first: int) -> Iterator[JobReturn]:
        """Run the jobs in turn in a child process. If it dies, another takes the rest."""
        done, forking = 0, multiprocessing.get_context("fork")
        while done < len(batch):
            reader, writer = forking.Pipe(duplex=False)
            child = forking.Process(
                target=self._serve, args=(batch[done:], first + done, reader, writer)
            )
            child.start()
            writer.close()
            try:
                with reader, suppress(EOFError):
                    while done < len(batch):
                        yield reader.recv()
                        done += 1
            except BaseException:
                child.terminate()
                raise
            finally:
                child.join()
            if done < len(batch):
                code = child.exitcode or 0
                cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                yield _failed(batch[done], f"Its process died: {cause}.")
                done += 1

    def _serve(self, batch: Batch, first: int, reader: Connection, writer: Connection) -> None:
        reader.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A handler would wait for a kernel to end.
        with suppress(KeyboardInterrupt, BrokenPipeError):
            for outcome in self._serial(batch, first):
                writer.send(outcome)

    def _parallel(self, batch: Batch, first: int) -> Iterator[JobReturn]:
        """Launch each stretch of jobs that compose at once, as launchers number jobs in a row."""
        start = 0
        for index, overrides in enumerate(batch):
            try:
                self.loader.load_sweep_config(self.config, list(overrides))
            except _FAULTS as error:
                yield from self._together(batch[start:index], first + start)
                yield _failed(overrides, _reason(error))
                start = index + 1
        yield from self._together(batch[start:], first + start)

    def _together(self, batch: Batch, first: int) -> Iterator[JobReturn]:
        """Launch a batch. A dead worker loses all of it, so halve it until the culprit is alone."""
        if not batch:
            return
        self.task.threads = threads_for_each(self.config, len(batch))
        try:
            yield from self.launcher.launch(batch, first)
        except OSError as error:  # Such as a cluster that cannot be reached.
            raise UserError(f"hydra/launcher failed: {error}") from error
        except Exception as error:
            if half := len(batch) // 2:
                yield from self._together(batch[:half], first)
                yield from self._together(batch[half:], first + half)
            else:
                cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
                yield _failed(batch[0], f"Its process died or never began: {cause}")


def _failed(overrides: Sequence[str], reason: str) -> JobReturn:
    outcome = JobReturn(overrides=overrides, status=JobStatus.FAILED)
    outcome.return_value = UserError(reason)
    return outcome


def _reason(error: Exception) -> str:
    return str(explain(error) if isinstance(error, CONFIG_FAULTS) else error)
