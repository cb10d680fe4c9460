"""Draw the ratios to onnxruntime."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measures import Row


def draw(rows: dict[str, Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 1.3 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, column, colour in ((-0.2, "compiled ×", "#1f6fb2"), (0.2, "eager ×", "#b5bec7")):
        places = [index + offset for index in range(len(rows))]
        ratios = [row[column] for row in rows.values()]
        bars = axes.barh(places, ratios, 0.38, color=colour, label=column.removesuffix(" ×"))
        axes.bar_label(bars, fmt="%.2g×", padding=3, fontsize=8)
    axes.axvline(1, color="#c0392b", linewidth=1, label="onnxruntime")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_xlabel("speed, relative to onnxruntime")
    axes.set_title(title, fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})
