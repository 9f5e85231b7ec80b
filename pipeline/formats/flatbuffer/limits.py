"""Sets limits on the size of the models that are read."""

from pipeline.errors import UserError

MAX_FILE_BYTES = 64 * 2**30
MAX_ATTACHED_BYTES = 2**30
MAX_GRAPHS = 10_000
MAX_NESTING = 32
MAX_OPERATORS = 100_000
MAX_TENSORS = 400_000
MAX_NAME_BYTES = 2**20
# LiteRT's kernels count elements in 32 bits.
MAX_ACTIVATION_ELEMENTS = 2**31 - 1
MAX_ACTIVATION_BYTES = 64 * 2**30


def check_limit(what: str, amount: int, most: int) -> None:
    if amount > most:
        raise UserError(
            f"{what} is {amount:,}, and the limit is {most:,}. "
            "The file is corrupt, or the model must be split."
        )
