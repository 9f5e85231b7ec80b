"""Fills a template and writes it as one file that needs no network."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from pipeline.report.charts import Chart
from pipeline.report.figures import FIGURES, shown
from pipeline.util.files import replacing
from pipeline.util.names import short_name, with_short_names

_TEMPLATES = Path(__file__).parent / "templates"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"FIGURES": FIGURES, "shown": shown}
    environment.filters |= {"short": short_name, "short_names": with_short_names}
    return environment


def _plotly() -> Path:
    """Find Plotly's JavaScript. Importing its Python would take longer than the whole report."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'plotly'")
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def write_page(directory: Path, template: str, charts: Mapping[str, Chart], **values: Any) -> None:
    """Write report.html. The scripts come last, so that the verdict shows before they load."""
    style = (_TEMPLATES / "report.css").read_text("utf-8")
    page = _environment().get_template(template).render(charts=charts, style=style, **values)
    scripts = [*([_plotly()] if charts else []), _TEMPLATES / "report.js"]
    with replacing(directory / "report.html") as partial, partial.open("wb") as file:
        file.write(page.encode(errors="replace"))
        for script in scripts:
            file.writelines((b"\n<script>", script.read_bytes(), b"</script>"))
        file.write(b"\n</body></html>\n")
