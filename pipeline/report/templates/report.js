"use strict";

const one = (selector) => document.querySelector(selector);

function goTo(id) {
  if (id) location.hash = id;
}

function drawCharts() {
  const common = {
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { l: 60, r: 20, t: 30, b: 40 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  };
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
  };
  const drawn = Object.entries(CHARTS).map(async ([name, { data, layout }]) => {
    const chart = await Plotly.newPlot(`chart-${name}`, data, { ...common, ...layout }, config);
    chart.on("plotly_click", (event) => goTo(event.points[0].customdata));
  });
  return Promise.all(drawn);
}

function navigateGraph() {
  const rows = [...document.querySelectorAll(".row[id]")];
  const texts = rows.map((row) =>
    `${row.textContent} ${row.querySelector("bdi").title}`.toLowerCase(),
  );
  let matches = [];
  let current = 0;
  const show = () => {
    one("#found").textContent = matches.length ? `${current + 1} of ${matches.length}` : "no match";
    matches[current]?.scrollIntoView({ block: "nearest" });
  };
  one("#find").addEventListener("input", (event) => {
    const wanted = event.target.value.trim().toLowerCase();
    matches = rows.filter((row, i) =>
      row.classList.toggle("match", wanted !== "" && texts[i].includes(wanted)),
    );
    current = 0;
    if (wanted) show();
    else one("#found").textContent = "";
  });
  one("#find").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !matches.length) return;
    current = (current + (event.shiftKey ? matches.length - 1 : 1)) % matches.length;
    show();
  });
  one("#overview").addEventListener("click", (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    goTo(rows[Math.floor(((event.clientX - box.left) / box.width) * rows.length)]?.id);
  });
}

function sortRuns() {
  const body = one("#runs tbody");
  let sorted = 0;
  let direction = 1;
  one("#runs thead").addEventListener("click", ({ target: { cellIndex } }) => {
    direction = cellIndex === sorted ? -direction : 1;
    sorted = cellIndex;
    const value = ({ cells: { [cellIndex]: cell } }) =>
      cell?.dataset.value ?? cell?.textContent.trim() ?? "";
    // Empty cells stay last in both directions.
    const order = (a, b) => !a - !b || direction * (a - b || a.localeCompare(b));
    body.append(...[...body.rows].sort((a, b) => order(value(a), value(b))));
  });
}

if (one("#graph")) navigateGraph();
if (one("#runs")) sortRuns();
drawCharts().then(() => (document.body.dataset.ready = "true"));
