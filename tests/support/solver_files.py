"""Reads the layer config that a solver writes."""

import json


def final(outcome):
    return outcome.directory / "solver" / "FinalConfiguration.mpq.json"


def wide_layers(outcome):
    layers = json.loads(final(outcome).read_text())["layers"] or []
    return [layer["name"] for layer in layers if layer["dtype"] in ("int16", "weights8")]
