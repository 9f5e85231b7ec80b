"""Which values of a plan share a grid once it is tied."""

import pytest

from pipeline.config import Propagation, QuantizeConfig
from pipeline.graph import DType, Grid, Model
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from tests.support.nets import Net

TARGETS = pytest.mark.parametrize("target", [Circle(), LiteRT()], ids=lambda target: target.name)


def planned(net, outputs, target, scales, propagation=Propagation.full):
    """Plan a model in which each tensor, left alone, would have the given scale."""
    model = Model((net.graph(*outputs),))
    ranges = Ranges({tensor: (0.0, 255.0 * scale) for tensor, scale in scales.items()})
    scheme = Scheme.of(QuantizeConfig(), model, target, levels=[8, 16])
    return Recipe(model, scheme, ranges, propagation).plan({})


def scale(value):
    return value.grid.scale.item()


@TARGETS
def test_a_join_hands_its_grid_back_through_a_reshape(target):
    n = Net()
    x = n.input(4)
    a, b = n.map("ABS", x), n.map("ADD", x, x)
    flat = n.reshape(a, [4])
    both = n.concatenate([flat, b], 0)
    scales = {x: 1, a: 1, flat: 1, b: 2, both: 2}
    assert scale(planned(n, [both], target, scales).made[a]) == 2
    assert scale(planned(n, [both], target, scales, Propagation.none).made[a]) == 1


@pytest.mark.parametrize(("target", "read_as"), [(Circle(), 1), (LiteRT(), 2)])
def test_an_input_with_another_reader_is_converted_only_for_a_strict_kernel(target, read_as):
    n = Net()
    x = n.input(4)
    a = n.map("ABS", x)
    b = n.map("ADD", a, a)
    both = n.concatenate([a, b], 0)
    plan = planned(n, [both], target, {x: 1, a: 1, b: 2, both: 2})
    assert scale(plan.made[a]) == 1
    assert scale(plan.uses[n.operators[-1]][0]) == read_as


@TARGETS
def test_a_fixed_grid_outlasts_a_tie(target):
    n = Net()
    x = n.input(4)
    probable = n.map("LOGISTIC", x)
    both = n.concatenate([probable, x], 0)
    plan = planned(n, [both], target, {x: 1 / 64, probable: 1 / 255, both: 1 / 64})
    assert scale(plan.made[probable]) == 1 / 256


@TARGETS
def test_the_outputs_of_a_split_take_the_grid_of_its_input(target):
    n = Net()
    x = n.input(4)
    parts = n.split(x, 0, 2)
    plan = planned(n, parts, target, {x: 4, parts[0]: 1, parts[1]: 4})
    assert [scale(plan.made[part]) for part in parts] == [4, 4]


@TARGETS
def test_a_joined_constant_is_rounded_on_the_grid_of_the_output(target):
    n = Net()
    x = n.input(4)
    both = n.concatenate([x, n.const([1.0, 2.0])], 0)
    plan = planned(n, [both], target, {x: 2, both: 2})
    assert plan.uses[n.operators[0]][1].grid == plan.made[both].grid


def test_an_output_is_no_finer_than_its_kernel_can_reach():
    n = Net()
    x, y = n.input(4), n.input(4)
    product = n.map("MUL", x, y)
    plan = planned(n, [product], LiteRT(), {x: 1, y: 2, product: 0.125})
    assert plan.made[product].grid == Grid.of(DType.int8, 2.01 * 1 * 2, -128)
