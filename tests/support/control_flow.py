"""Models with signatures, branches, loops, state and dynamic shapes, and checks of their runs."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from pipeline.engine.score import decibels
from pipeline.engine.session import Session
from pipeline.graph import DType, Model, Operator, Options, Signature, Tensor, constant
from tests.support.in_memory import deployed
from tests.support.nets import RELU, Net, save

ROW = 1, 8
PLAIN_OUTPUT = "model.outputs={0:plain}"  # These loops settle, and leave little variation.


def sqnr(expected, actual):
    return decibels(np.square(expected).sum(), np.square(actual - expected).sum())


def are_integer(graph):
    return [op.outputs[0].is_quantized for op in graph.operators if op.layout]


def call(n, code, inputs, like, **graphs):
    outputs = tuple(t.like(f"{code}{len(n.operators)}_{i}", t.dtype) for i, t in enumerate(like))
    fields = {f"{role}SubgraphIndex": index for role, index in graphs.items()}
    options = Options(f"{code.title().replace('_', '')}Options", fields)
    n.operators.append(Operator(code, tuple(inputs), outputs, options))
    return outputs


def compare(n, code, x, limit):
    made = Tensor(f"{code}{len(n.operators)}", DType.bool, (1,))
    return n.add(code, [x, n.const(limit, x.dtype)], made)


def two_signatures():
    weights, graphs = Net().normal(64, 64, std=0.1), []
    for key in "encode", "decode":
        n = Net(len(graphs))
        hidden = n.dense(n.input(1, 64, name=f"{key}_x"), 64, weights=weights, name="shared")
        graphs.append(n.graph(n.dense(hidden, 4, name=f"{key}_y"), name=key))
    signatures = [Signature(g.name, i, {"x": 0}, {"y": 0}) for i, g in enumerate(graphs)]
    samples = {"encode_x": n.normal(40, 1, 64), "decode_x": n.normal(40, 1, 64, std=30)}
    return Model(tuple(graphs), signatures=tuple(signatures)), samples


def check_signatures(run, tmp_path, settings):
    model, samples = two_signatures()
    outcome = run(*save(tmp_path, model, samples), *settings)
    result = outcome.model
    assert result.signatures == model.signatures and outcome.sqnr > 25
    assert [are_integer(graph) for graph in result.graphs] == [[True, True]] * 2
    shared = [
        op.inputs[1].data for op in result.operators if op.layout and op.name.startswith("shared")
    ]
    assert outcome.path.read_bytes().count(shared[0].tobytes()) == 1
    np.testing.assert_array_equal(*shared)
    for key in ("encode", "decode") if outcome.path.suffix == ".tflite" else ():
        expected, actual = (
            Interpreter(str(path)).get_signature_runner(key)(x=samples[f"{key}_x"][0])["y"]
            for path in (tmp_path / "net.tflite", outcome.path)
        )
        assert sqnr(expected, actual) > 25


def branch(name, gain, seed):
    n = Net(seed)
    weights = n.normal(8, 8, std=gain / 3)
    return n.graph(n.dense(n.input(*ROW), 8, weights=weights, name=f"{name}_dense"), name=name)


def branching(threshold):
    n = Net()
    x, choice = n.dense(n.input(*ROW), 8), n.input(1, dtype=DType.int32)
    [y] = call(n, "IF", [compare(n, "GREATER", choice, threshold), x], [x], then=1, **{"else": 2})
    model = Model((n.graph(n.dense(y, 4)), branch("often", 1, 1), branch("rarely", 3, 2)))
    return model, {"x0": n.normal(40, *ROW), "x1": np.arange(40, dtype=np.int32)[:, None] % 2}


def loop_graphs(counter, rounds, step):
    cond, body = Net(), Net(1)
    count, _ = cond.input(1, dtype=counter), cond.input(*ROW)
    test = cond.graph(compare(cond, "LESS", count, rounds), name="cond")
    count, x = body.input(1, dtype=counter), body.input(*ROW)
    count = body.add("ADD", [count, body.const(1, counter)], count.like("next", counter))
    return test, body.graph(count, step(body, x), name="body")


def loop(n, x, counter, first):
    start = constant("start", [0], counter)
    return call(n, "WHILE", [start, x], [start, x], cond=first, body=first + 1)[1]


def recur(n, x):
    return n.map("TANH", n.dense(x, 8, weights=n.normal(8, 8, std=0.1), bias=n.normal(8)))


def check_nested_loops(run, tmp_path, settings):
    def outer(n, x):
        x = loop(n, x, DType.int32, 3)
        flag = compare(n, "LESS", n.inputs[0], 1)
        return call(n, "IF", [flag, x], [x], then=5, **{"else": 6})[0]

    n = Net()
    main = n.graph(loop(n, n.dense(n.input(*ROW), 8), DType.int32, 1))
    loops = *loop_graphs(DType.int32, 2, outer), *loop_graphs(DType.int32, 3, recur)
    model = Model((main, *loops, branch("first", 1, 1), branch("later", 2, 2)))
    outcome = run(*save(tmp_path, model, n.samples(20)), *settings, PLAIN_OUTPUT)
    assert outcome.sqnr > 25 and "float_operators" not in outcome.result
    assert [x for g in outcome.model.graphs for x in are_integer(g)] == [True] * 4


def variable(n):
    handle = Tensor("state", DType.other, (), extra={"type": "RESOURCE"})
    return n.add("VAR_HANDLE", [], handle, "VarHandleOptions", sharedName="state", container="")


def with_resource():
    init, n = Net(), Net(1)
    zeros = init.const(np.zeros(ROW))
    init.operators += [Operator("ASSIGN_VARIABLE", (variable(init), zeros), ())]
    call(n, "CALL_ONCE", [], [], init=1)
    handle = variable(n)
    old = n.dense(n.add("READ_VARIABLE", [handle], ROW), 8, weights=n.normal(8, 8, std=0.2))
    new = n.map("TANH", n.map("ADD", n.dense(n.input(*ROW), 8), old))
    n.operators.append(Operator("ASSIGN_VARIABLE", (handle, new), ()))
    return Model((n.graph(n.dense(new, 4)), init.graph(name="init"))), n


def with_variable_tensor():
    n = Net()
    state = Tensor("state", DType.float32, ROW, extra={"isVariable": True})
    weights = [n.const(x) for x in (n.normal(8, 8, std=0.1), 0.8 * np.eye(8), np.full(8, 0.3))]
    inputs = n.dense(n.input(*ROW), 8), *weights, state
    new = n.add("RNN", inputs, ROW, "RNNOptions", fusedActivationFunction=RELU)
    return Model((n.graph(n.dense(new, 4)),)), n


def check_carried_state(run, tmp_path, build, settings):
    model, n = build()
    samples = n.samples(40)
    outcome = run(*save(tmp_path, model, samples), *settings, PLAIN_OUTPUT)
    assert outcome.sqnr > 20 and all(are_integer(outcome.model.main))
    assert not any("branch" in note or "VARIABLE" in note for note in outcome.result["notes"])
    sessions = Session.simulating(model), deployed(outcome.model)
    expected, actual = (
        np.array([session.run([x], resume=True) for x in samples["x0"]]) for session in sessions
    )
    afresh = np.array([sessions[0].run([x]) for x in samples["x0"]])
    assert sqnr(expected, actual) > 24 > sqnr(expected, afresh)


def check_dynamic_shapes(run, tmp_path, settings):
    def dynamic(name, channels):
        shape, signature = (1, 1, 1, channels), (-1, -1, -1, channels)
        return Tensor(name, DType.float32, shape, shape_signature=signature)

    n = Net()
    x = n.input(1, 1, 1, 3, signature=(-1, -1, -1, 3))
    inputs = x, n.const(n.normal(4, 3, 3, 3, std=0.2)), n.const(n.normal(4))
    y = n.add("CONV_2D", inputs, dynamic("conv", 4), "Conv2DOptions", strideH=1, strideW=1)
    y = n.map("MUL", y, n.map("LOGISTIC", n.reduce("MEAN", y, [1, 2], keep=True)))
    size = n.add(
        "SHAPE", [y], Tensor("size", DType.int32, (4,)), "ShapeOptions", outType=DType.int32
    )
    y = n.add("RESHAPE", [n.reshape(y, [-1]), size], dynamic("map", 4))
    outcome = run(*save(tmp_path, n.model(y), {"x0": n.normal(20, 1, 9, 12, 3)}), *settings)
    result = outcome.model
    assert result.main.inputs[0].shape_signature == (-1, -1, -1, 3)
    assert result.main.outputs[0].shape_signature == (-1, -1, -1, 4)
    assert not any("SHAPE " in op for op in outcome.result.get("float_operators", ()))
    sessions = Session.simulating(n.model(y)), deployed(result)
    for shape in (3, 7, 5, 3), (1, 20, 16, 3):
        sample = [n.normal(*shape)]
        [expected], [actual] = (session.run(sample) for session in sessions)
        assert actual.shape == (*shape[:3], 4) and sqnr(expected, actual) > 24
