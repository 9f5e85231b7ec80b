"""report.html, most of it as headless Chromium shows it."""

import json
import os
import re
import shutil

import pytest

from pipeline.graph import DType, Grid
from pipeline.report.drawing import ROW, draw
from pipeline.report.layers import Span, operator_rows
from pipeline.report.run_page import write_run_report
from tests.support.nets import RELU, Net, classifier
from tests.support.sweeps import FAULTY, write_stage

REPORT = "dump.report=true", "refine=none"
MARKUP = '</script><img src=x onerror="document.title=1"><a href="#x">b</a> &amp; %{y} <!-- 层'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,1000"
)


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, directory):
        from selenium.webdriver.support.wait import WebDriverWait

        self.driver.get((directory / "report.html").as_uri())
        WebDriverWait(self.driver, 60).until(lambda _: self.all("body[data-ready]"))
        # The page's policy turns any request into an error here.
        assert [e for e in self.driver.get_log("browser") if e["level"] == "SEVERE"] == []

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return [text.strip() for text in self.driver.execute_script(script, selector)]

    def point_at(self, element):
        from selenium.webdriver import ActionChains

        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
        return ActionChains(self.driver).move_to_element(element).pause(0.2)

    def shows(self, element):
        return self.driver.execute_script(
            "const box = arguments[0].getBoundingClientRect();"
            "return arguments[0].contains(document.elementFromPoint(box.x + 400, box.y + 9))",
            element,
        )


@pytest.fixture(scope="module")
def page():
    webdriver = pytest.importorskip("selenium.webdriver")
    browser, driver_path = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver_path):
        pytest.skip("chromium or chromedriver is not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["--no-sandbox"] * as_root:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield Page(driver)


def test_the_verdict_comes_first_and_every_chart_is_drawn(run, page, tmp_path):
    search = "solver=bisection", "solver.qerror_ratio=0.5", "solver.levels=[8,16]"
    outcome = run(*classifier(tmp_path), *REPORT, *search)
    page.open(outcome.directory)
    sections = [section.get_attribute("id") for section in page.all("section")]
    assert sections == ["verdict", "layers", "graph", "ranges", "solver", "config"]
    verdict = page.one("#verdict").text
    assert verdict.startswith("Passed")
    assert f"{outcome.sqnr:.1f} dB" in verdict and " ms" in verdict
    for chart in ("errors", "ranges", "steps", "front"):
        assert page.all(f"#chart-{chart} .point")
    shown = dict(zip(page.texts(".row .name"), page.texts(".row b"), strict=True))
    for layer in ("stem", "depthwise", "sum", "logits"):
        assert shown[layer].split(",")[0] == outcome.result["layers"][layer].split("/")[0]
    page.point_at(page.all("#chart-errors .point")[1]).click().perform()
    assert page.texts(".row:target .name") == ["depthwise"]


def test_names_stay_text(run, page, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.util.names.LONGEST", 200)
    net = Net()
    hidden = net.dense(net.input(1, 8, name=f"in{MARKUP}"), 8, name=MARKUP)
    page.open(run(*net.save(tmp_path, net.dense(hidden, 4)), *REPORT, "solver=none").directory)
    assert MARKUP in page.texts(".row .name")
    titles = "return [...document.querySelectorAll('.row bdi')].map((name) => name.title)"
    assert MARKUP in page.driver.execute_script(titles)
    page.point_at(page.one("#chart-errors .point")).perform()
    assert MARKUP in page.texts("#chart-errors .hovertext")[0]
    assert not page.all("img, svg a")
    assert page.driver.title.startswith("net.tflite")


def test_2000_operators_can_be_searched(run, page, tmp_path):
    net = Net()
    x = net.input(1, 4)
    for block in range(1000):
        y = net.dense(x, 4, act=RELU, weights=net.normal(4, 4, std=0.001), name=f"dense {block}.")
        x = net.add("ADD", [x, y], x.shape)
    overrides = *net.save(tmp_path, x, count=5), *REPORT, "solver=none", "dump.min_sqnr_db=null"
    directory = run(*overrides).directory
    assert (directory / "report.html").stat().st_size < 7e6
    page.open(directory)
    assert len(page.texts(".row[id]")) == 2002
    assert not page.shows(page.one("#op1975"))
    page.one("#find").send_keys("dense 987.")
    assert page.one("#found").text == "1 of 1"
    assert page.shows(page.one("#op1975"))
    page.point_at(page.one("#overview")).click().perform()
    assert abs(int(page.one(".row:target").get_attribute("id")[2:]) - 1000) < 10


def test_sensitivity_refinement_and_the_chosen_point(run, page, tmp_path):
    outcome = run(*classifier(tmp_path), "experiment=fast")
    shares = {"stem": {"activation": 0.1, "weights": 0.2}, "sum": {"activation": 0.7, "weights": 0}}
    front = [{"mae": 2 - n, "wide_mac_share": n, "chosen": n == 1} for n in range(2)]
    step = {
        "name": "rounding",
        "kept": True,
        "noise": "weights",
        "mae_before": 2.0,
        "mae_after": 1.0,
    }
    record = outcome.result | {"solver": {"front": front}, "refine": {"steps": [step]}}
    model = outcome.model
    drawing = draw(model.main, operator_rows(model, {}, shares))
    write_run_report(outcome.directory, record, [drawing])
    page.open(outcome.directory)
    assert page.texts(".ranking a") == ["sum", "stem"]
    assert len(page.all("#chart-sensitivity .point")) == 4
    assert page.texts("#chart-front .legendtext") == ["front", "chosen"]
    assert page.texts("#refinement td") == ["rounding", "kept", "weights", "2", "1"]


def test_a_sweeps_report_links_its_runs_and_sorts(cli, page, tmp_path):
    write_stage(tmp_path)
    cli(*FAULTY, "probe.fault='<img src=x>',none", "target=circle,litert", "dump.report=true")
    page.open(tmp_path / "out")
    assert page.one("h1").text == "Sweep: 2 of 4 runs passed"
    assert page.texts("td.reason[colspan]") == ["<img src=x>"] * 2
    assert page.all(".chart .point")
    assert not page.all("img")
    heading = next(cell for cell in page.all("#runs th") if cell.text == "file bytes")
    heading.click()
    ascending = page.texts("#runs td:first-child")
    heading.click()
    assert page.texts("#runs td:first-child") == [*ascending[1::-1], "0", "1"]
    page.one("#run0 a").click()
    assert page.one("h1").text.startswith("Failed")


def test_a_failed_run_replaces_an_earlier_report(cli, tmp_path):
    overrides = "experiment=fast", "dump.report=true", "hydra.run.dir=out"
    assert cli(*overrides).returncode == 0
    assert cli(*overrides, "dump.min_sqnr_db=90").returncode == 1
    text = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "<h1>Failed" in text
    assert "dump.min_sqnr_db=90" in text


def test_fast_measures_no_layer(run):
    text = (run("experiment=fast", "dump.report=true").directory / "report.html").read_text("utf-8")
    assert list(json.loads(re.search("const CHARTS = (.*);</script>", text)[1])) == ["ranges"]


def test_a_skip_connection_gets_its_own_lane():
    net = Net()
    x = net.input(1, 4)
    y = net.dense(net.dense(x, 4), 4)
    model = net.model(net.add("ADD", [x, y], x.shape))
    drawing = draw(model.main, operator_rows(model, {}, {}))
    dots = {int(y) // ROW: x for x, y in re.findall(r"M(\S+) (\d+)", drawing.dots["float"])}
    assert dots[0] == dots[3] == dots[4] != dots[1] == dots[2]
    edges = re.findall(r"M\S+ (\d+)V[^M]* (\d+)", drawing.edges["float"])
    rows = {(int(start) // ROW, int(end) // ROW) for start, end in edges}
    assert rows == {(0, 1), (1, 2), (0, 3), (2, 3), (3, 4)}


@pytest.mark.parametrize(
    ("observed", "clipped", "levels"), [((0, 255), 0, 256), ((0, 511), 0.5, 256), ((0, 9), 0, 10)]
)
def test_clipping_and_levels(observed, clipped, levels):
    span = Span("", None, observed, Grid.of(DType.uint8, 1))
    assert (span.clipped, span.levels) == (clipped, levels)
