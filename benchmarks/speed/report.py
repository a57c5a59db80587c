"""Results as a Markdown table and as a chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from measuring import Result

HEADER = "| Work | Lazulite | Peer | Ratio | Goal | |\n|---|---|---|---|---|---|"


def caption(about: Mapping[str, object]) -> str:
    return "; ".join(f"{name} {value}" for name, value in about.items())


def markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_row(result: Result) -> str:
    cells = (
        result.work,
        f"{figure_text(result.ours)} {result.unit}",
        f"{figure_text(result.theirs)}, {result.peer}",
        f"{result.ratio:.2f}x",
        result.goal + (": **short**" if result.met is False else ""),
        result.remark,
    )
    return markdown_row(cells)


def draw_chart(results: Sequence[Result], path: Path) -> None:
    """A bar for each ratio that has a goal, with a tick at that goal."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = [result for result in results if result.goal]
    places = range(len(shown))
    goals = [float(result.goal.partition("x")[0]) for result in shown]
    figure = Figure(figsize=(8, 1 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b50aa" if result.met else "#e08a1e" for result in shown]
    axes.barh(places, [result.ratio for result in shown], 0.7, color=colours)
    axes.scatter(goals, places, 170, "black", marker="|", zorder=3)
    for place, result, goal in zip(places, shown, goals, strict=True):
        axes.text(max(result.ratio, goal) + 0.03, place, f"{result.ratio:.2f}x", va="center")
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(places, [result.work for result in shown])
    axes.set_xlabel("Speed over the peer's. A tick is the goal; orange is short of it.")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"
