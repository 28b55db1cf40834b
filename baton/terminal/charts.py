"""Draws four panels of curves, in the terminal or to an image file."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import plotext
from rich.console import Console
from rich.text import Text

from baton.terminal.text import one_line
from baton_common.errors import SetupError
from baton_common.extras import import_extra

Row: TypeAlias = Mapping[str, Any]
Panels: TypeAlias = Mapping[str, Callable[[Row], float | None]]  # each panel's title, and how it reads y from a row

_MARKS = "ox+*#@"  # these tell curves apart in a terminal without colour
_COLOURS = "blue", "red", "green", "magenta", "cyan", "yellow"


class Chart:
    def __init__(self, points: Sequence[tuple[str, float, Row]], x_label: str, panels: Panels) -> None:
        """A point has its curve's name, its x, and the row from which each panel takes a y."""
        self.x_label = x_label
        self.names = list(dict.fromkeys(name for name, _, _ in points))
        self.xs = sorted({x for _, x, _ in points})
        self.has_curves = len(self.xs) > 1  # with a single x, bars are drawn
        self.panels = {title: {name: (list[float](), list[float]()) for name in self.names} for title in panels}
        for name, x, row in sorted(points, key=lambda point: point[1]):
            for title, measure in panels.items():
                if (y := measure(row)) is not None:
                    xs, ys = self.panels[title][name]
                    xs.append(x)
                    ys.append(y)

    @property
    def ticks(self) -> list[float]:
        return self.xs[:: -(-len(self.xs) // 8)] if self.has_curves else []

    def top(self, title: str) -> float:
        return max((y for _, ys in self.panels[title].values() for y in ys), default=0) or 1


def print_chart(console: Console, chart: Chart) -> None:
    plotext.main().clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(min(console.width, 140), 28)
    plotext.subplots(2, 2)
    plotext.theme("clear")
    for number, (title, curves) in enumerate(chart.panels.items()):
        panel = plotext.subplot(number // 2 + 1, number % 2 + 1)
        panel.title(title)
        for index, (xs, ys) in enumerate(curves.values()):
            mark, colour = _MARKS[index % len(_MARKS)], _COLOURS[index % len(_COLOURS)]
            if ys and chart.has_curves:
                panel.plot(xs, ys, marker="braille", color=colour)
                panel.scatter(xs, ys, marker=mark, color=colour)
            elif ys:
                panel.bar([index + 1], ys, marker=mark, color=colour, width=0.5)
        panel.ylim(0, chart.top(title))
        panel.xticks(chart.ticks)
        if chart.has_curves:
            panel.xlabel(chart.x_label)
    console.print(Text.from_ansi(plotext.build()), soft_wrap=True)
    for index, name in enumerate(chart.names):
        console.print(f"{_MARKS[index % len(_MARKS)]} {one_line(name)}", style=_COLOURS[index % len(_COLOURS)])


class ChartImage:
    def __init__(self, path: Path) -> None:
        """Checks for matplotlib and the file's suffix now, so that a long run does not fail at its end."""
        self._path = path
        self._figure: Any = import_extra("matplotlib.figure", "plot", "--plot").Figure((10, 7), layout="constrained")
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SetupError(f"--plot writes .png, .svg or .pdf, not {path}.")

    def draw(self, chart: Chart) -> None:
        for (title, curves), axes in zip(chart.panels.items(), self._figure.subplots(2, 2).flat, strict=True):
            for index, (name, (xs, ys)) in enumerate(curves.items()):
                style = {"label": name.replace("$", r"\$"), "color": f"C{index}"}
                if chart.has_curves:
                    axes.plot(xs, ys, marker="o", clip_on=False, **style)
                else:
                    axes.bar_label(axes.bar([index], ys or [0], **style), fmt="{:.3g}")
            axes.set(title=title, ylim=(0, 1.1 * chart.top(title)), xticks=chart.ticks, axisbelow=True)
            axes.set(**{"xlabel": chart.x_label} if chart.has_curves else {"xlim": (-1, len(curves))})
            axes.grid(alpha=0.3)
        self._figure.legend(*self._figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
        self._figure.savefig(self._path)
