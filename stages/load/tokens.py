"""Opens a language model's samples, and holds some back for scoring."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config import DataConfig
from pipeline.config.language import LANGUAGE
from pipeline.config.unread import refuse_unread
from pipeline.errors import UserError
from pipeline.formats.bundle import bundled_tokenizer
from pipeline.formats.datasets import tokens
from pipeline.graph import Array, Model
from pipeline.language.interface import interface_of
from pipeline.language.texts import Texts
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from stages.load.holdout import check_split, held_count

_READ = "path", "validation_path", "tokenizer", "count", "holdout"
# A prefill signature is chosen for sequences of at most this length.
_LONGEST = 512


@dataclass
class LanguageData(DataConfig, Stage):
    """This stage makes `data` from token ids or text, in sequences that one call can read."""

    needs = ("model",)
    makes = ("data",)
    unkeyed = ("path", "validation_path", "tokenizer")

    def check(self) -> None:
        check_split(self)
        formats = {"format": self.format, "validation_format": self.validation_format}
        arrays = [key for key, kind in formats.items() if f".{kind}" in tokens.ARRAY_SUFFIXES]
        refuse_unread("data", vars(self), DataConfig, (*_READ, *arrays))
        if self.path is None:
            raise UserError(
                "A language model needs data.path: an .npy file of token ids, or a text file with "
                "data.tokenizer. quantize=QuantizeWeights rounds without samples, and less well."
            )

    def run(self, run: Run, model: Model) -> Artifacts:
        assert self.path is not None
        interface_of(model)  # A model of another kind is the first thing to say.
        fitted, length = self.open(run, "data.path", self.path, model, None)
        held: list[Array] = []
        if self.validation_path is not None:
            held, _ = self.open(run, "data.validation_path", self.validation_path, model, length)
        elif count := held_count(len(fitted), self.holdout):
            chosen = set(random.Random(self.seed).sample(range(len(fitted)), count))
            held = [x for at, x in enumerate(fitted) if at in chosen]
            fitted = [x for at, x in enumerate(fitted) if at not in chosen]
        run.record["data"] = {
            "format": "tokens",
            "calibration_samples": len(fitted),
            "validation_samples": len(held),
            "calibration_tokens": sum(map(len, fitted)),
        }
        return {"data": Texts(fitted=fitted, held_back=held, length=length)}

    def open(
        self, run: Run, key: str, text: str, model: Model, length: int | None
    ) -> tuple[list[Array], int]:
        """The different sequences of a file, and the length of the call that reads them."""
        path = Path(text).expanduser()
        tokens.require_file(key, path)
        run.reads(key, path)
        if path.suffix.lower() in tokens.ARRAY_SUFFIXES:
            rows = tokens.read_ids(key, path)
            own = min(2 ** (rows.shape[1].bit_length() - 1), _LONGEST) if len(rows) > 1 else None
            entry = interface_of(model, length or own).prefill
            sequences = tokens.windows([*rows], entry.length)
        else:
            entry, tokenizer = interface_of(model, length).prefill, self.load_tokenizer(run, model)
            enough = entry.length * self.count if self.count else LANGUAGE.most_tokens
            sequences = tokens.tokenized(
                tokens.read_text(key, path), tokenizer, entry.length, enough
            )
        if not sequences:
            raise UserError(f"{key}: {path} holds no sequence of two tokens or more.")
        most = self.count if key == "data.path" else None
        most = most or max(LANGUAGE.most_tokens // len(sequences[0]), 1)
        distinct = list({x.tobytes(): x for x in sequences}.values())
        count = min(most, len(distinct))
        sequences = [distinct[at * len(distinct) // count] for at in range(count)]
        for low, high in ((x.min(), x.max()) for x in sequences):
            if low < 0 or high >= entry.vocabulary:
                raise UserError(
                    f"{key}: {path} gives the token id {low if low < 0 else high}, but the model "
                    f"knows 0 to {entry.vocabulary - 1}. Use its own tokenizer, and no padding."
                )
        return sequences, entry.length

    def load_tokenizer(self, run: Run, model: Model) -> Any:
        if self.tokenizer is None:
            if definition := bundled_tokenizer(model):
                return tokens.load_tokenizer(definition, "The tokenizer in model.path")
            raise UserError(
                "A file that is not .npy or .npz is read as text, which needs data.tokenizer: "
                "the model's tokenizer.json."
            )
        path = Path(self.tokenizer).expanduser()
        if not (path := path / "tokenizer.json" if path.is_dir() else path).is_file():
            raise UserError(f"data.tokenizer: there is no file {path}. Give a tokenizer.json.")
        run.reads("data.tokenizer", path)
        return tokens.load_tokenizer(
            tokens.read_text("data.tokenizer", path), f"data.tokenizer: {path}"
        )
