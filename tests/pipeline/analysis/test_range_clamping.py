"""Ranges are cut to what their readers can tell apart, and no further."""

import math

import pytest

from pipeline.analysis.range_clamping import clamp_ranges
from pipeline.graph import Model
from tests.support.nets import Net

WIDE = (-100.0, 100.0)


def clamped(net, outputs, spans, row_maxima=None, bits=8):
    return clamp_ranges(Model((net.graph(*outputs),)), spans, row_maxima or {}, bits)


@pytest.mark.parametrize(
    ("code", "made", "bits", "expected"),
    [
        ("RELU", (0, 100), 8, (0, 100)),
        ("RELU6", (0, 6), 8, (0, 6)),
        ("TANH", (-1, 1), 8, (-4, 4)),
        ("TANH", (-1, 1), 16, (-6.5, 6.5)),
        ("LOGISTIC", (0, 1), 8, (-8, 8)),
        ("ELU", (-1, 100), 8, (-8, 100)),
        ("SIN", (-1, 1), 8, WIDE),
    ],
)
def test_an_input_is_cut_where_its_reader_saturates(code, made, bits, expected):
    n = Net()
    x = n.input(4)
    y = n.map(code, x)
    assert clamped(n, [y], {x: WIDE, y: made}, bits=bits).spans == {x: expected, y: made}


def test_a_tensor_keeps_what_any_reader_needs_and_an_output_keeps_all():
    n = Net()
    x = n.input(4)
    squashed, rectified = n.map("TANH", x), n.map("RELU6", x)
    spans = {x: WIDE, squashed: (-1, 1), rectified: (0, 6)}
    assert clamped(n, [squashed, rectified], spans).spans[x] == (-4, 6)
    assert clamped(n, [squashed, rectified, x], spans).spans[x] == WIDE


@pytest.mark.parametrize(
    ("code", "operand", "made", "expected"),
    [
        ("ADD", 1.0, (-99, 101), (-1, 5)),
        ("SUB", 1.0, (-101, 99), (1, 7)),
        ("MUL", -2.0, (-200, 200), (-3, 0)),
        ("DIV", 2.0, (-50, 50), (0, 12)),
    ],
)
def test_a_limit_passes_back_through_arithmetic(code, operand, made, expected):
    n = Net()
    x = n.input(4)
    inner = n.map(code, x, operand)
    y = n.map("RELU6", inner)
    assert clamped(n, [y], {x: WIDE, inner: made, y: (0, 6)}).spans[x] == expected


def test_a_mask_is_cut_to_where_it_still_hides_a_score():
    n = Net()
    scores, mask = n.input(1, 4), n.const([0, 0, 0, -1e9])
    logits = n.map("ADD", scores, mask)
    y = n.softmax(logits)
    result = clamped(n, [y], {scores: (-4, 5), logits: (-1e9, 5), y: (0, 1)}, {logits: -2.0})
    low = -2 - 8 - math.log(4)
    assert result.spans[scores] == (-4, 5)
    assert result.spans[logits] == pytest.approx((low, 5))
    assert result.bounds[n.operators[0], 1][0] == pytest.approx(low - 5)
