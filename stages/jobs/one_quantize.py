"""Turns the options of ONE's one-quantize into the keys of an experiment with the same result."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipeline.config.data import DataFormat
from pipeline.errors import UserError, suggestion
from pipeline.formats.one.layer_config import LayerFile
from pipeline.formats.one.onecc import Step
from pipeline.graph import DType, Granularity

Convert = Callable[[str], Any]


def _number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError("it must be finite")
    return value


def _one_of(**names: str) -> Convert:
    def convert(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"use {' or '.join(names)}")
        return names[text.lower()]

    return convert


def _same(*names: object) -> Convert:
    return _one_of(**{str(name): str(name) for name in names})


def _types(text: str) -> str:
    return ",".join(_same(*DType)(part.strip()) for part in text.split(","))


# These tables give each of one-quantize's options its key here, and the conversion of its text.
_DTYPES: dict[str, tuple[str, Convert]] = {
    "input_dtype": ("quantize.input_model_dtype", _same(*DType)),
    "input_model_dtype": ("quantize.input_model_dtype", _same(*DType)),
    "quantized_dtype": ("quantize.output_model_dtype", _same(*DType)),
}
_EDITS: dict[str, tuple[str, dict[str, tuple[str, Convert]]]] = {
    "force_quantparam": (
        "ForceQuantParam",
        {
            "tensor_name": ("quantize.tensor_names", str),
            "scale": ("quantize.scales", _number),
            "zero_point": ("quantize.zero_points", int),
        },
    ),
    "copy_quantparam": (
        "CopyQuantParam",
        {f"{end}_tensor_name": (f"quantize.{end}_tensor_names", str) for end in ("src", "dst")},
    ),
    "fake_quantize": ("ConvertToFakeQuantizedModel", {}),
    "requantize": ("Requantize", _DTYPES),
}
_CALIBRATED: dict[str, tuple[str, Convert]] = {
    **_DTYPES,
    "input_data": ("data.path", str),
    "input_data_format": ("data.format", _same(*DataFormat.__members__)),
    "granularity": ("quantize.granularity", _same(Granularity.layer, Granularity.channel)),
    "input_type": ("quantize.input_type", _types),
    "output_type": ("quantize.output_type", _types),
    "mode": ("/calibrate", _same("percentile", "moving_average")),
    "min_percentile": ("calibrate.min_percentile", _number),
    "max_percentile": ("calibrate.max_percentile", _number),
    "moving_avg_batch": ("calibrate.moving_avg_batch", int),
    "moving_avg_const": ("calibrate.moving_avg_const", _number),
}
_BISECTION: dict[str, tuple[str, Convert]] = {
    "ampq_qerror_ratio": ("solver.qerror_ratio", _number),
    "bisection_type": ("solver.side", _one_of(auto="auto", i16_front="front", i16_back="back")),
    "ampq_bisection_visq": ("solver.visq_file", str),
}
_PATTERNS = {
    "u8_layernorm_with_s16_variance": "solver.layernorm",
    "u8_softmax_with_s16_sub_exp": "solver.softmax",
}
_FLAGS = {
    "TF-style_maxpool": "quantize.TF_style_maxpool",
    "save_min_max": "quantize.save_min_max",
    "save_intermediate": "dump.recorded",
}
_METRICS = "mae", "mape", "mpeir", "mse", "top1_match", "top5_match"
# Every run logs and scores, so these need no key.
_ALWAYS = "verbose", "evaluate_result", *(f"print_{metric}" for metric in _METRICS)
_LOST = {
    "output_path": "the result is model.circle in the run directory, which hydra.run.dir names.",
    "generate_profile_data": "no profiling data is written.",
}
_KNOWN = [
    *("input_path", "quant_config", "test_data", "ampq", "ampq_algorithm"),
    *(option for _, options in _EDITS.values() for option in options),
    *(*_EDITS, *_CALIBRATED, *_BISECTION, *_PATTERNS, *_FLAGS),
]


class Translation:
    """Holds the experiment for one call of one-quantize, and remarks on what it leaves out."""

    def __init__(self, step: Step) -> None:
        self.from_cfg = step.from_cfg
        self.left = {key: value for key, value in step.options.items() if value not in ("", None)}
        self.keys: dict[str, Any] = {}
        """By dotted name. One that starts with a slash chooses a group's option."""
        self.remarks: list[str] = []
        self.take({"input_path": ("model.path", str)})
        self.require("input_path", "model.path")
        if self.flag("ampq"):
            self.calibrated()
            self.search()
        elif edit := next(filter(self.flag, _EDITS), None):
            self.keys["/quantize"], options = _EDITS[edit]
            self.take(options)
            for option, (key, _) in options.items():
                self.require(option, key)
        else:
            self.take({"quant_config": ("quantize.quant_config", str)})
            self.take({"test_data": ("data.validation_path", str)})
            self.calibrated()
        self.remarks += [self.left_out(option) for option in self.left if option not in _ALWAYS]

    @property
    def experiment(self) -> dict[str, Any]:
        """The content of the experiment's file."""
        chosen = [{f"override {key}": x} for key, x in self.keys.items() if key.startswith("/")]
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in self.keys.items():
            if not key.startswith("/"):
                group, name = key.split(".")
                groups[group][name] = value
        return {"defaults": ["one", "_self_", *chosen], **groups}

    def take(self, options: dict[str, tuple[str, Convert]]) -> None:
        for option, (key, convert) in options.items():
            if (given := self.left.pop(option, None)) is not None:
                listed = key.endswith(("names", "scales", "zero_points"))
                texts = given if listed and isinstance(given, list) else [given]
                try:
                    values = [convert(str(text).strip()) for text in texts]
                except ValueError as error:
                    raise UserError(f"{option} is {given!r}: {error}.") from error
                self.keys[key] = values if listed else values[0]

    def require(self, option: str, key: str) -> None:
        if key not in self.keys:
            raise UserError(f"The options of one-quantize lack {option}. Add it.")

    def flag(self, option: str) -> bool:
        if (given := self.left.pop(option, None)) is None:
            return False
        says_no = str(given).lower() in ("false", "no", "off", "0")
        if says_no and self.from_cfg:
            self.remarks.append(
                f"{option}={given} is taken as true, as one-quantize takes any value in a .cfg. "
                "To turn it off, delete that line and import again."
            )
        return self.from_cfg or not says_no

    def calibrated(self) -> None:
        self.take(_CALIBRATED)
        self.keys |= {key: True for option, key in _FLAGS.items() if self.flag(option)}
        if "data.path" not in self.keys:
            self.keys.pop("data.format", None)
            self.keys["/data"] = "random"
            self.remarks.append("There is no input_data, so it calibrates on noise, but not ONE's.")
        if "quantize.granularity" not in self.keys:
            self.default_granularity()

    def default_granularity(self) -> None:
        """That of one-quantize is `layer`, unless the layer config has another."""
        path = self.keys.get("quantize.quant_config")
        try:
            file = LayerFile.read(Path(path).expanduser()) if path else LayerFile()
        except UserError as error:
            raise UserError(f"{error} It sets the granularity; import where onecc runs.") from error
        if not file.granularity:
            wide = self.keys.get("quantize.output_model_dtype", str(file.dtype)) == "int16"
            self.keys["quantize.granularity"] = "channel" if wide else "layer"
            self.remarks += ["int16 has no granularity `layer`, so it goes by channel."] * wide

    def search(self) -> None:
        self.keys["/solver"] = "bisection"
        self.take({"ampq_algorithm": ("/solver", _same("bisection", "pattern"))})
        if self.keys["/solver"] == "bisection":
            self.take(_BISECTION)
        else:
            self.keys |= {key: self.flag(option) for option, key in _PATTERNS.items()}
            if not any(self.keys[key] for key in _PATTERNS.values()):
                raise UserError(f"ampq_algorithm=pattern needs {' or '.join(_PATTERNS)}.")
        if self.keys.get("dump.recorded"):
            self.keys["dump.intermediate_models"] = True

    @staticmethod
    def left_out(option: str) -> str:
        unknown = f"one-quantize has no such option.{suggestion(option, _KNOWN)}"
        idle = "one-quantize ignores it beside the other options."
        reason = _LOST.get(option, idle if option in _KNOWN else unknown)
        return f"{option} is not carried over: {reason}"
