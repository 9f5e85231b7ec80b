"""Reads a language model's samples: arrays of token ids, or a text file and its tokenizer."""

import codecs
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError, installing, some
from pipeline.formats.datasets.numpy_files import load_npy, load_npz
from pipeline.graph import Array

ARRAY_SUFFIXES = ".npy", ".npz"
MAX_FILE_BYTES = 2**30
# A text is read in this many evenly spaced stretches, if it is longer than the run needs.
_STRETCHES = 64
_CHARACTERS_PER_TOKEN = 8


def require_file(key: str, path: Path) -> None:
    if not path.is_file():
        raise UserError(
            f"{key}: {path} is not a file. Give an .npy file of token ids, or a text file."
        )
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(
            f"{key}: {path} has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}. "
            "A few hundred paragraphs are enough."
        )


def read_ids(key: str, path: Path) -> Array:
    """Read token ids as a matrix with a sequence in each row."""
    arrays = {"": load_npy(path)} if path.suffix.lower() == ".npy" else load_npz(path)
    names = [name for name in arrays if len(arrays) == 1 or name in ("input_ids", "tokens")]
    if not names:
        raise UserError(f"{key}: {path} holds {some(arrays)}. Name the token ids 'tokens'.")
    ids = arrays[names[0]]
    if (
        ids.dtype.kind not in "iu"
        or not ids.size
        or ids.ndim == 0
        or max((1, *ids.shape[1:-1])) > 1
    ):
        raise UserError(
            f"{key}: {path} holds {ids.dtype} {list(ids.shape)}. "
            "Give token ids as integers, with the shape [samples, length] or [length]."
        )
    return ids.reshape(-1, ids.shape[-1]).astype(np.int64)


def read_text(key: str, path: Path) -> str:
    """Read UTF-8, or UTF-16 with its mark, with any line ends."""
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(
            f"{key}: {path} is not UTF-8 text (see byte {error.start:,}). "
            "Save it as UTF-8, or give token ids in an .npy file."
        ) from error
    if "\0" in text:
        raise UserError(f"{key}: {path} is not text. Give UTF-8, or token ids in an .npy file.")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def load_tokenizer(definition: str, where: str) -> Any:
    """Make a tokenizer from the text of a tokenizer.json."""
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise UserError(
            f"Text needs the tokenizers library, unlike token ids. {installing('tokenizers')}"
        ) from error
    try:
        tokenizer = Tokenizer.from_str(definition)
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(
            f"{where} is no tokenizer.json of the tokenizers library: {error}."
        ) from error


def tokenized(text: str, tokenizer: Any, length: int, tokens: int) -> list[Array]:
    """Cut a text into sequences, which start as the tokenizer starts one. `tokens` are enough."""

    def ids(piece: str, *, special: bool = False) -> list[int]:
        return list(tokenizer.encode(piece, add_special_tokens=special).ids)

    size = max(tokens // _STRETCHES, 2 * length) * _CHARACTERS_PER_TOKEN
    starts = range(0, len(text), max(len(text) // _STRETCHES, 1))
    stretches = [text[at : at + size] for at in starts] if len(text) > size * _STRETCHES else [text]
    first, marked = ids(text[:size])[:1], ids(text[:size], special=True)
    opening = np.array(marked[: marked.index(first[0])] if first else [], np.int64)
    pieces = windows([np.array(ids(x), np.int64) for x in stretches], length - len(opening))
    return [np.concatenate([opening, piece]) for piece in pieces]


def windows(sequences: list[Array], length: int) -> list[Array]:
    """Cut sequences into pieces of at most `length`. A short rest after a whole one is dropped."""
    return [
        piece
        for sequence in sequences
        for at in range(0, len(sequence), length)
        if len(piece := sequence[at : at + length]) >= max(length // 2 if at else 0, 2)
    ]
