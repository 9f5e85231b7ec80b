"""One run of litert-quantizer, in its own environment: RECIPE MODEL [SAMPLES.npz]."""

import os
import sys

import numpy as np
from litert_quantizer import quantizer, recipe


def main(name: str, model: str, samples: str | None = None) -> None:
    job, calibration = quantizer.Quantizer(model, getattr(recipe, name)()), None
    if samples:
        arrays = dict(np.load(samples))
        rows = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        calibration = job.calibrate({"main": rows}, num_threads=len(os.sched_getaffinity(0)))
    job.quantize(calibration, serialize_to_path="model.tflite")


if __name__ == "__main__":
    main(*sys.argv[1:])
