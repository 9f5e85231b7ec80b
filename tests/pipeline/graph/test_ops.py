"""The table of operator facts."""

from collections import Counter

import pytest

from pipeline.formats.flatbuffer.schema import schema_of
from pipeline.graph import Format, Trait
from pipeline.graph.ops import _ROWS, OPS
from pipeline.targets.circle import Circle
from pipeline.targets.litert import LiteRT
from pipeline.targets.onert import Onert

SCHEMAS = [schema_of(file_format) for file_format in Format]


def test_each_code_is_in_exactly_one_row():
    counts = Counter(code for codes in _ROWS for code in codes.split())
    assert [code for code, count in counts.items() if count > 1] == []


def test_each_code_and_options_table_is_in_a_schema():
    assert OPS.keys() <= {code for schema in SCHEMAS for code in schema.codes}
    tables = {table for schema in SCHEMAS for table in (*schema.options, *schema.options2)}
    assert {f"{info.options}Options" for info in OPS.values() if info.options} <= tables


@pytest.mark.parametrize("target", [Circle, LiteRT, Onert])
def test_a_target_has_kernels_only_for_codes_of_its_schema(target):
    assert target.kernels.keys() <= schema_of(target.format).codes.keys()


@pytest.mark.parametrize(
    ("trait", "implied"),
    [
        (Trait.RESHAPES, Trait.REARRANGES),
        (Trait.REARRANGES, Trait.MOVES),
        (Trait.JOINS, Trait.MOVES),
        (Trait.MOVES, Trait.SELECTS),
    ],
)
def test_a_trait_comes_with_the_one_that_it_implies(trait, implied):
    assert all(implied in info.traits for info in OPS.values() if trait in info.traits)
