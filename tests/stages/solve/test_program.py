"""The integer program against exhaustive search."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from pipeline.plan.costs import Costs
from stages.solve.linear import value_of
from stages.solve.noise_terms import measure_noise
from stages.solve.program import Program
from stages.solve.solver import Solver
from tests.support.nets import RELU, Net

SEARCHES = []


@dataclass
class Onlooker(Solver):
    def solve(self, search):
        SEARCHES.append((search, measure_noise(search, list(search.levels.values()))))
        return {}


def residual(folder, seed):
    net = Net(seed)
    widths = net.random.integers(4, 40, 2).tolist()
    x = net.dense(net.input(1, 12), widths[0], act=RELU)
    y = net.dense(net.dense(x, widths[1], act=RELU), widths[0])
    x = net.add("ADD", [x, y], x.shape)
    return net.save(folder, net.dense(net.reshape(x, [1, 1, widths[0]]), 5))


def cost_by_hand(search, levels):
    """From the graph and the cost model alone."""
    graph, costs, total = search.recipe.model.main, Costs(), 0
    for op in graph.operators:
        total += costs.operator(op, search.levels[levels[op.layer]])
        widths = {max(levels[x.layer], 8) for x in (op, *graph.consumers[op.outputs[0]])}
        total += costs.conversion(op.outputs[0], 8) * (len(widths) > 1)
    return total


def noise_by_hand(search, terms, levels):
    recipe = search.recipe
    modes = {
        op.layer: str(recipe.resolve(op, search.levels[levels[op.layer]]))
        for op in recipe.model.operators
    }
    return sum(t.noise[0] for t in terms if any(modes[name] in t.modes for name in t.layers))


def wide_share_by_hand(search, levels):
    operators = search.recipe.model.operators
    wide = sum(op.macs for op in operators if levels[op.layer] > 8)
    return wide / sum(op.macs for op in operators)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("target", "levels"), [("circle", [8, 16]), ("litert", [8, 16]), ("litert", [4, 8, 16])]
)
def test_the_program_finds_what_exhaustive_search_finds(run, tmp_path, seed, target, levels):
    solver = "solver=none", f"solver._target_={__name__}.Onlooker", f"solver.levels={levels}"
    run(*residual(tmp_path, seed), f"target={target}", "refine=none", *solver)
    search, terms = SEARCHES.pop()
    program = Program(search, list(search.levels.values()), terms)

    def by_hand(choice):
        share = wide_share_by_hand(search, choice)
        return cost_by_hand(search, choice), noise_by_hand(search, terms, choice), share

    def solved(objective, *limits):
        layers = program.layers(program.solve(objective, limits))
        default = search.recipe.scheme.default
        return by_hand({name: layers.get(name, default).level for name in search.free})

    every = product(levels, repeat=len(search.free))
    choices = (dict(zip(search.free, choice, strict=True)) for choice in every)
    weightless = [op.layer for op in search.recipe.model.operators if not op.macs]
    cost, noise, share = np.transpose(
        [by_hand(choice) for choice in choices if all(choice[name] > 4 for name in weightless)]
    )
    for part in (0.9, 0.6, 0.3, 0.1, 0.02):
        limit = noise.min() + part * np.ptp(noise)
        best = solved(program.cost, (program.noises[0], limit))
        assert best[1] <= limit and best[0] == pytest.approx(cost[noise <= limit].min())
        best = solved(program.noises[0], (program.budget_rows("max_wide_share")[0], part))
        assert best[2] <= part and best[1] == pytest.approx(noise[share <= part].min(), rel=1e-4)
    assert program.solve(program.cost, [(program.noises[0], -1e-3)]) is None


def test_the_noises_add_up_to_about_the_real_one(run, tmp_path):
    solver = "solver=none", f"solver._target_={__name__}.Onlooker"
    run(*residual(tmp_path, 0), "target=circle", "refine=none", *solver)
    search, terms = SEARCHES.pop()
    program, score = Program(search, list(search.levels.values()), terms), search.calibration.narrow
    predicted = value_of(program.noises[0], program.extreme(min))
    assert predicted == pytest.approx(score.noise.sum() / score.signal.sum(), rel=0.4)


def test_the_programs_time_is_that_of_the_model_that_is_built(run, tmp_path):
    n = Net()
    x = n.conv(n.input(1, 32, 32, 3), 32, 3, stride=2)
    x = n.map("ADD", x, n.depthwise(n.map("HARD_SWISH", n.conv(x, 32))))
    solver = "solver=none", f"solver._target_={__name__}.Onlooker"
    run(*n.save(tmp_path, n.conv(x, 16, 3), count=5), "refine=none", *solver)
    search, terms = SEARCHES.pop()
    program = Program(search, list(search.levels.values()), terms)
    choices = [*product(*program.options.values())][::7]
    assert len(choices) > 30
    for modes in choices:
        layers = dict(zip(program.options, modes, strict=True))
        predicted = value_of(program.work, program.variables(layers))
        assert predicted == pytest.approx(search.cost(search.build(search.choice(layers))), rel=0.1)
