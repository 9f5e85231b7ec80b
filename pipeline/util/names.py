"""Shortens the names that converters give tensors, for messages and the report.

model/conv2d_5/BiasAdd;model/conv2d_5/Conv2D;...                 =>   model/conv2d_5/BiasAdd…
Net/torch.nn.Sequential_blocks/my.Block_6/torch.nn.Linear_fc1;5  =>   …blocks.6.fc1;5
"""

import re

LONGEST = 48
# litert-torch spells each step into a module as its class's full name, "_", and the attribute.
_MODULE = re.compile(r"(?:\w+\.)+_?[^\W_]+_(\w+)")
_QUOTED = re.compile(r"'([^'\s]+)'")


def short_name(name: str) -> str:
    """The part that tells a name from its neighbours. An ellipsis stands for the rest."""
    if len(name) <= LONGEST:
        return name
    # A fused operator joins the names of its parts, and a number may follow the last.
    first, *others = name.strip(";").split(";")
    number = "".join(f";{last}" for last in others[-1:] if last.isdecimal())
    steps = [found[1] for step in first.split("/") if (found := _MODULE.fullmatch(step))]
    kept = (".".join(steps) or first) + number
    if steps or len(kept) > LONGEST:
        return "…" + kept[1 - LONGEST :]
    return kept + "…"


def with_short_names(text: str) -> str:
    """Shorten each name that stands in quotes."""
    return _QUOTED.sub(lambda found: f"'{short_name(found[1])}'", text)
