"""Draws the README's picture from the table `latency` of docs/benchmarks.md."""

import matplotlib.pyplot as plt

from benchmarks.command import PAGE, table_in

SERIES = {
    "Default": ("circle-quant, default", "#0b62c4", "o"),
    "Its static": ("litert-quantizer, static 8 bits", "#d1600a", "s"),
    "Its dynamic": ("litert-quantizer, dynamic 8 bits", "#8a8a8a", "^"),
}


def draw() -> None:
    lines = table_in(PAGE.read_text(encoding="utf-8"), "latency")[1].splitlines()
    header, _, *rows, _ = (line.strip("| ").split(" | ") for line in lines)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for column, (label, colour, marker) in SERIES.items():
        cells = (row[header.index(column)].removesuffix(" dB").split(", ") for row in rows)
        speeds, levels = zip(*(map(float, cell) for cell in cells if len(cell) == 2), strict=True)
        axes.scatter(levels, speeds, 45, colour, marker=marker, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.axvline(20, color="black", linewidth=0.8, linestyle=":")
    axes.set_yscale("log")
    axes.set_yticks(ticks := [0.25, 0.5, 1, 2, 4], [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set(
        title=f"{len(rows)} models on LiteRT. Up and to the right is better.",
        xlabel="SQNR on unseen samples, dB (the default goal is 20)",
        ylabel="Times as fast as the float model",
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False, columnspacing=0.6)
    figure.savefig(PAGE.with_name("speed.svg"), metadata={"Date": None})


if __name__ == "__main__":
    draw()
