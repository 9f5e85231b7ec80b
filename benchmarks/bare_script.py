"""A bare LiteRT float run on all cores: MODEL SAMPLES.npz. Writes its own time to `seconds`."""

import os
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def main(model: str, samples: str) -> None:
    arrays = list(np.load(samples).values())
    started = time.perf_counter()
    interpreter = Interpreter(model, num_threads=len(os.sched_getaffinity(0)))
    interpreter.allocate_tensors()
    inputs = [details["index"] for details in interpreter.get_input_details()]
    for sample in zip(*arrays, strict=True):
        for index, values in zip(inputs, sample, strict=True):
            interpreter.set_tensor(index, values)
        interpreter.invoke()
    Path("seconds").write_text(str(time.perf_counter() - started))


if __name__ == "__main__":
    main(*sys.argv[1:])
