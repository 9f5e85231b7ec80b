"""Language models of any size, with random weights, in the form of litert-torch's exports."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from zlib import crc32

import numpy as np
from flatbuffers import flexbuffers

from pipeline.graph import DType, Graph, Model, Signature, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.rewrite.normalize import drop_dead_operators
from pipeline.util.mapped import Store

_EPSILON = 1e-5


@dataclass(frozen=True)
class Transformer:
    """Layers of attention with one head, and of a gated MLP."""

    layers: int = 2
    width: int = 64
    hidden: int = 128
    head: int = 32
    vocabulary: int = 256
    length: int = 16
    tied: bool = True
    softcap: float | None = None
    prefill_logits: bool = False

    def with_cache(self) -> Model:
        """A model with the signatures `prefill_<length>` and `decode`."""
        bodies, weights = list[Graph](), _Weights()
        prefill, decode = (_Graph(self, weights, n, bodies) for n in (self.length, 1))
        sides = {f"prefill_{self.length}": prefill.cached(logits=self.prefill_logits)}
        sides["decode"] = decode.cached(logits=True)
        graphs = [Graph(*(tuple(x.values()) for x in ends), ops) for *ends, ops in sides.values()]
        signatures = tuple(
            Signature(key, at, *({name: i for i, name in enumerate(x)} for x in ends))
            for at, (key, (*ends, _)) in enumerate(sides.items())
        )
        model = Model((*graphs, *bodies), signatures=signatures)
        # As in a real export, the prefill ends with the last layer's keys and values.
        needed = {*graphs[0].outputs}
        for op in reversed(graphs[0].operators):
            needed |= {*op.operands} if needed & {*op.outputs} else set()
        unneeded = {op: [] for op in graphs[0].operators if op.outputs[0] not in needed}
        return model.replacing(unneeded)

    def plain(self, lookup: str = "EMBEDDING_LOOKUP", ids: DType = DType.int32) -> Model:
        """The same function, from ids to logits."""
        b = _Graph(self, _Weights(), self.length, None)
        tokens = Tensor("ids", ids, (1, self.length))
        hidden = np.triu(np.full((self.length, self.length), -1e9), 1)
        positions = constant("positions", np.arange(self.length), DType.int32)
        x = b.embedded(tokens, positions, lookup)
        for layer in range(self.layers):
            x = b.block(layer, x, constant("mask", hidden), lambda _, made: made)
        logits = b.logits(x)
        return drop_dead_operators(Model((Graph((tokens,), (logits,), tuple(b.operators)),)))

    def texts(self, count: int, seed: int = 0) -> np.ndarray:
        """Token ids, of which a few are frequent as in a language."""
        odds = 1 / np.arange(3, self.vocabulary + 3)
        random = np.random.default_rng(seed)
        return random.choice(self.vocabulary, (count, self.length), p=odds / odds.sum())


class _Weights:
    """Draws each constant once, from its name."""

    def __init__(self) -> None:
        self.get, self.store = cache(self._draw), Store()

    def _draw(self, name: str, *shape: int, gain: float = 1.0) -> np.ndarray:
        random = np.random.default_rng(crc32(name.encode()))
        if len(shape) == 1:  # A norm's gain, with the few large channels of real models.
            gains = np.where(random.random(shape) < 0.05, 6.0, 1.0)
            return (gains / np.sqrt(np.square(gains).mean())).astype(np.float32)
        rank = shape[1] // 8
        normal = partial(random.standard_normal, dtype=np.float32)
        values = normal((shape[0], rank)) @ normal((rank, shape[1])) * rank**-0.5
        values += 0.3 * normal(shape)
        return self.store.keep(values * np.float32(gain * shape[1] ** -0.5))


class _Graph(Builder):
    def __init__(
        self, sizes: Transformer, weights: _Weights, length: int, bodies: list[Graph] | None
    ) -> None:
        super().__init__(f"tokens{length}")
        self.sizes, self.weights, self.length, self.bodies = sizes, weights, length, bodies

    def const(self, name: str, *shape: int, gain: float = 1.0) -> Tensor:
        return constant(name, self.weights.get(name, *shape, gain=gain))

    def table(self, name: str) -> Tensor:
        return self.const(name, self.sizes.vocabulary, self.sizes.width, gain=2.0)

    def dense(self, x: Tensor, weights: Tensor) -> Tensor:
        made = Tensor(f"{self.layer}/{weights.name}", x.dtype, (*x.shape[:-1], weights.shape[0]))
        inputs, table = (x, weights, None), "FullyConnectedOptions"
        return self.add("FULLY_CONNECTED", inputs, made, table, keepNumDims=True)

    def project(self, x: Tensor, name: str, width: int, gain: float = 1.0) -> Tensor:
        return self.dense(x, self.const(name, width, x.shape[-1], gain=gain))

    def norm(self, x: Tensor, name: str) -> Tensor:
        def spelled(b: Builder, x: Tensor, gain: Tensor) -> Tensor:
            power = b.map("ADD", b.reduce("MEAN", b.map("MUL", x, x), [2], keep=True), _EPSILON)
            return b.map("MUL", b.map("MUL", x, b.map("RSQRT", power)), gain)

        gain = self.const(name, x.shape[-1])
        if self.bodies is None:
            return spelled(self, x, gain)
        body, inputs = Builder(f"{self.layer}/{name}"), (x.like("x"), gain.like("gain"))
        made = spelled(body, *inputs)
        self.bodies.append(Graph(inputs, (made,), tuple(body.operators)))
        attributes = np.frombuffer(flexbuffers.Dumps({"epsilon": _EPSILON}), np.uint8)
        fields = {"name": "odml.rms_norm", "compositeAttributes": attributes}
        fields["decompositionSubgraphIndex"] = len(self.bodies) + 1
        kind = "STABLEHLO_COMPOSITE"
        return self.add(kind, (x, gain), x.shape, "StableHLOCompositeOptions", **fields)

    def embedded(self, tokens: Tensor, positions: Tensor, lookup: str) -> Tensor:
        shape, table = (1, self.length, self.sizes.width), self.table("embedding")
        if lookup == "GATHER":
            x = self.add(lookup, (table, tokens), shape, "GatherOptions")
        else:
            flat = self.reshape(tokens, [-1], Tensor("flat", tokens.dtype, (self.length,)))
            x = self.reshape(self.add(lookup, (flat, table), shape[1:]), shape)
        places = self.reshape(self.add("CAST", [positions], positions.shape), (1, -1, 1))
        angles = self.map("MUL", places, constant("rates", np.geomspace(1, 0.01, shape[2])))
        return self.map("ADD", x, self.map("MUL", self.map("SIN", angles), 0.1))

    def block(
        self, layer: int, x: Tensor, mask: Tensor, remember: Callable[[str, Tensor], Tensor]
    ) -> Tensor:
        sizes, y = self.sizes, self.norm(x, f"attention_norm{layer}")
        shape, table = (1, 1, self.length, sizes.head), "BatchMatMulOptions"
        q, k, v = (self.reshape(self.project(y, f"{n}{layer}", sizes.head), shape) for n in "qkv")
        k, v = remember(f"kv_cache_k_{layer}", k), remember(f"kv_cache_v_{layer}", v)
        scores = self.add("BATCH_MATMUL", (q, k), (*shape[:3], sizes.length), table, adjY=True)
        scores = self.map("ADD", self.map("MUL", scores, 0.5 * sizes.head**-0.5), mask)
        odds = self.add("SOFTMAX", [scores], scores.shape, "SoftmaxOptions", beta=1.0)
        y = self.reshape(self.add("BATCH_MATMUL", (odds, v), shape, table), shape[1:])
        x = self.map("ADD", x, self.project(y, f"o{layer}", sizes.width, 0.2))
        y = self.norm(x, f"mlp_norm{layer}")
        gate, up = (self.project(y, f"{name}{layer}", sizes.hidden) for name in ("gate", "up"))
        y = self.map("MUL", self.map("MUL", gate, self.map("LOGISTIC", gate)), up)
        return self.map("ADD", x, self.project(y, f"down{layer}", sizes.width, 0.2))

    def logits(self, x: Tensor) -> Tensor:
        table = self.table("embedding" if self.sizes.tied else "head")
        logits = self.dense(self.norm(x, "final_norm"), table)
        if cap := self.sizes.softcap:
            logits = self.map("MUL", self.map("TANH", self.map("MUL", logits, 1 / cap)), cap)
        return logits

    def cached(self, *, logits: bool) -> tuple[dict[str, Tensor], dict[str, Tensor], tuple]:
        """The named inputs and outputs, and the operators, of a graph with a KV cache."""
        sizes, outputs = self.sizes, {}
        tokens = Tensor("tokens", DType.int32, (1, self.length))
        positions = Tensor("input_pos", DType.int32, (self.length,))
        mask = Tensor("mask", DType.float32, (1, 1, self.length, sizes.length))
        inputs = {tensor.name: tensor for tensor in (tokens, positions, mask)}
        zero, one, zeros = (constant("", x, DType.int32) for x in ([0], [1], [0, 0]))
        first = self.add("SLICE", (positions, zero, one), one.like("first", DType.int32))
        start = self.concatenate([zeros, first, zero], 0, Tensor("start", DType.int32, (4,)))

        def remember(name: str, made: Tensor) -> Tensor:
            inputs[name] = Tensor(name, DType.float32, (1, 1, sizes.length, sizes.head))
            operands = inputs[name], made, start
            outputs[name] = self.add("DYNAMIC_UPDATE_SLICE", operands, inputs[name].shape)
            return outputs[name]

        x = self.embedded(tokens, positions, "EMBEDDING_LOOKUP")
        for layer in range(sizes.layers):
            x = self.block(layer, x, mask, remember)
        outputs |= {"logits": self.logits(x)} if logits else {}
        return inputs, outputs, tuple(self.operators)
