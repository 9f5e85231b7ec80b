"""A language model as one list of operators, from a sample's tokens to the input of its head.

A prefill graph stops at the last layer's keys and values: the rest of that layer, and the head,
are only in the decode graph. The program then hands over from one to the other.

    prefill, once for a sample  ->  HANDOVER  ->  the end of decode, once for each chosen position
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pipeline.analysis.liveness import Liveness, divisible
from pipeline.analysis.weights import address
from pipeline.errors import UserError
from pipeline.graph import Graph, Model, Operator, Tensor, Trait
from pipeline.language.interface import Entry, interface_of, is_lookup
from pipeline.rewrite.composites import inline_composites

HANDOVER = "HANDOVER"
# A norm, even spelled out, has at most this many operators between its input and its output.
_NORM_DEPTH = 10


@dataclass(frozen=True, eq=False)
class Site:
    """The products that read one tensor, such as a layer's queries, keys and values."""

    cut: int
    """The position of the first of them."""
    input: Tensor
    products: list[Operator]
    residual: Tensor | None = None
    """What the site's only product is added to."""

    @property
    def depth(self) -> int:
        return self.products[0].weights.shape[1]


def is_product(op: Operator) -> bool:
    return op.code == "FULLY_CONNECTED" and op.has_weights


class Program:
    """Holds the operators, and the sites between which streams run them."""

    def __init__(self, model: Model, length: int) -> None:
        self.model = inline_composites(model)
        interface = interface_of(self.model, length)
        self.prefill, self.decode = prefill, decode = interface.prefill, interface.decode
        last = decode or prefill
        self.head, self.finish = _head(last)
        """The product that makes the logits, and the elementwise operators after it."""
        hidden, tail = self.head.data_input, []
        self.links = _links(prefill, decode) if decode else {}
        """By tensor of the decode graph, the prefill's that holds it for each token."""
        if decode:
            self.caches = {decode.caches[x][0]: made for x, (_, made) in prefill.caches.items()}
            tail = _needed(decode.graph.operators, [hidden], self.links)
            read = {hidden, *(t for op in tail for t in op.operands)}
            given = [t for t in dict.fromkeys((*self.links, *decode.graph.inputs)) if t in read]
            sources = (self.links.get(t) or self.caches.get(t) for t in given)
            tail.insert(0, Operator(HANDOVER, tuple(filter(None, sources)), tuple(given)))
        body = _needed(prefill.graph.operators, tail[0].operands if tail else [hidden])
        self.handover = len(body)
        self.graph = Graph(prefill.graph.inputs, (hidden,), (*body, *tail))
        if not divisible(self.graph):
            raise UserError("experiment=llm runs a layer at a time, and this model has variables.")
        self.live = Liveness(self.graph)
        self.sites = list(self._sites())
        self.lookups = list(filter(is_lookup, self.graph.operators))
        users = [*self.lookups, *(op for site in self.sites for op in site.products)]
        self.weights = {address(op.weights): op.weights for op in users}
        counts = Counter(address(op.weights) for op in users)
        readers = enumerate((*self.graph.operators, self.head))
        self.last_use = {address(op.weights): cut for cut, op in readers if op.has_weights}
        self.tables = {address(op.weights) for op in self.lookups}
        self.early = self.tables | {key for key, count in counts.items() if count > 1}
        """The weights that are not simply read at one site, and so are rounded before the rest."""

    def is_decoded(self, cut: int) -> bool:
        """Whether the tensors at a cut have an entry for each chosen position."""
        return cut > self.handover

    def is_narrow(self, site: Site) -> bool:
        """Whether a site reads no more than the hidden state, so that little is alive there."""
        return site.depth <= self.sites[-1].depth

    def _sites(self) -> Iterator[Site]:
        operators = (*self.graph.operators, self.head)
        prefilled = {address(op.weights) for op in operators[: self.handover] if is_product(op)}
        sites: dict[Tensor, Site] = {}
        for cut, op in enumerate(operators):
            if not is_product(op) or op.data_input not in self.live.made:
                continue
            if not (self.is_decoded(cut) and address(op.weights) in prefilled):
                # The last layer's queries are only decoded, but read what its keys do.
                site = sites.get(self.links.get(op.data_input, op.data_input))
                site = site or sites.setdefault(op.data_input, Site(cut, op.data_input, []))
                site.products.append(op)
        for site in sites.values():
            yield replace(site, residual=self._residual(site))

    def _residual(self, site: Site) -> Tensor | None:
        op, *others = site.products
        made = op.outputs[0]
        while (reader := self.graph.sole_consumer(made)) and reader.code == "RESHAPE":
            made = reader.outputs[0]
        if others or op.activation or not reader or reader.code != "ADD":
            return None
        other = reader.operands[reader.operands[0] is made]
        fits = other.size == made.size and other.shape[-1:] == op.weights.shape[:1]
        return other if fits and self.live.made.get(other, site.cut) < site.cut else None


def _head(entry: Entry) -> tuple[Operator, list[Operator]]:
    tensor, finish = entry.logits, list[Operator]()
    while tensor and (op := entry.graph.producer.get(tensor)):
        if is_product(op):
            return op, finish
        flowing = [t for t in op.operands if t.is_float and not t.is_constant]
        by_token = any(t.is_constant and t.size > (t.shape or (1,))[-1] for t in op.operands)
        computes = op.has(Trait.ELEMENTWISE) and not by_token
        if len(flowing) != 1 or not (computes or op.code == "RESHAPE"):
            break
        tensor, finish = flowing[0], [op] * computes + finish
    raise UserError(
        f"The logits come from {op or 'no operator'}. experiment=llm needs them to come from a "
        "FULLY_CONNECTED with constant weights, and at most elementwise operators after it."
    )


def _needed(
    operators: Iterable[Operator], wanted: Iterable[Tensor], known: Iterable[Tensor] = ()
) -> list[Operator]:
    """The operators that lead to some tensors, from the graph's inputs and the `known` ones."""
    given, kept = set(known), []
    missing = set(wanted) - given
    for op in reversed([*operators]):
        if not missing.isdisjoint(op.outputs):
            kept.append(op)
            missing |= set(op.operands) - given
    return kept[::-1]


def _links(prefill: Entry, decode: Entry) -> dict[Tensor, Tensor]:
    """Pair the two graphs' tensors from the last product that both have, back through its norm.

    Without such pairs, the whole decode graph runs for each position, which is only slower.
    """
    twins = {address(op.weights): op for op in prefill.graph.operators if is_product(op)}
    pairs = [
        (op.data_input, same.data_input)
        for op in filter(is_product, decode.graph.operators)
        if (same := twins.get(address(op.weights)))
        if same.data_input.size == prefill.length * op.data_input.size
    ][-1:]
    links: dict[Tensor, Tensor] = {}
    for _ in range(_NORM_DEPTH):
        earlier: list[tuple[Tensor, Tensor]] = []
        for own, twin in pairs:
            if not (own.shape[-1:] == twin.shape[-1:] == (own.size,)) or own in links:
                continue
            if twin.size == prefill.length * own.size:
                links[own] = twin
                earlier += _same_operands(_maker(decode.graph, own), _maker(prefill.graph, twin))
        pairs = earlier
    return links


def _same_operands(ours: Operator | None, theirs: Operator | None) -> list[tuple[Tensor, Tensor]]:
    """Pair what two operators read, if they are alike and their operands cannot be mistaken."""
    if not (ours and theirs) or ours.layout or ours.code != theirs.code:
        return []
    pairs = list(zip(ours.operands, theirs.operands, strict=False))
    flowing = [(own, twin) for own, twin in pairs if not (own.is_constant or twin.is_constant)]
    fixed = [pair for pair in pairs if pair not in flowing]
    alike = all(
        x.is_constant and y.is_constant and np.array_equal(x.values, y.values) for x, y in fixed
    )
    # The hidden state is a sum, whose two terms are of one size and may come in any order.
    return flowing if alike and len({own.size for own, _ in flowing}) == len(flowing) else []


def _maker(graph: Graph, tensor: Tensor) -> Operator | None:
    while (op := graph.producer.get(tensor)) and op.code == "RESHAPE":
        tensor = op.operands[0]
    return op
