"""The front of error against cost, from the choices that a search measured."""

import json

from pipeline.formats.one.layer_config import layer_config
from pipeline.plan.recipe import Layers
from stages.solve.search import Search


def write_front(search: Search, tried: list[Layers], chosen: Layers, model_path: str) -> None:
    """Of the measured choices, those that no other beats in both error and cost, and the result."""
    points = [(search.figures(layers), layers) for layers in tried]
    costs = ("wide_mac_share", "wide_activation_share", "weight_bytes")

    def beaten(own: dict[str, float]) -> bool:
        return any(
            other["mae"] < own["mae"] and all(other[key] <= own[key] for key in costs)
            for other, _ in points
        )

    recipe = search.recipe
    front: list[dict[str, object]] = []
    for figures, layers in sorted(points, key=lambda point: -point[0]["mae"]):
        if layers == chosen or not beaten(figures):
            name = f"solver/Front_{len(front) + 1}.mpq.json"
            search.run.write(
                name, layer_config(recipe.scheme.default, recipe.layers(layers), model_path)
            )
            front.append({**figures, "chosen": layers == chosen, "quant_config": name})
    search.record["front"] = front
    search.run.write("pareto.json", json.dumps({"points": front}, indent=2) + "\n")
