"""Writes the result once more with Huffman-coded weights, for `dump.enable_huffman_code`."""

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.huffman import compressible, with_streams
from pipeline.formats.flatbuffer.packing import stored_bytes
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.targets import Target
from pipeline.util.files import replacing
from stages.dump.written import Written

NAME = "huffman.circle"


def check(target: Target) -> None:
    if not target.format.can_compress:
        raise UserError(
            f"dump.enable_huffman_code needs a Circle file, and target={target.name} writes "
            f"{target.format.value}, which has no compressed tensors. Set target=circle, or drop "
            "the key."
        )


def write(written: Written) -> None:
    run, streams = written.run, compressible(written.result)
    with replacing(run.directory / NAME) as partial:
        write_model(with_streams(written.result, streams), partial)
        size = partial.stat().st_size
    distinct = {id(stream): tensor for tensor, stream in streams.items()}.values()
    run.record["huffman"] = {
        "file": NAME,
        "bytes": size,
        "tensors": len(streams),
        "plain_tensor_bytes": sum(len(stored_bytes(tensor)) for tensor in distinct),
        "coded_tensor_bytes": sum(len(streams[tensor]) for tensor in distinct),
    }
    run.note(
        f"{NAME} ({size:,} bytes) is for storage and transfer: ONE's tools cannot decode it, "
        "so deploy the plain model."
    )
