"""Sets up the command line's process, and turns each fault into a message and an exit status."""

import gc
import io
import os
import sys
from pathlib import Path

from pipeline.errors import UserError
from pipeline.util.text import printable

# The engine spreads its own work over the cores. BLAS threads would compete with it, and make
# sums depend on the number of cores.
_BLAS_THREADS = (
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OMP_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def main() -> None:
    for name in _BLAS_THREADS:
        os.environ.setdefault(name, "1")
    sys.path.append(str(Path.cwd()))  # Users' own stages, solvers and data functions.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.disable()  # Until a job starts: imports leave no garbage.
    from pipeline.cli.dispatch import dispatch
    from pipeline.compose.loader import CONFIG_FAULTS, explain

    try:
        dispatch(sys.argv[1:])
    except CONFIG_FAULTS as error:
        sys.exit(printable(f"error: {explain(error)}"))
    except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UserError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # The interpreter's last collections then have nothing to visit.
