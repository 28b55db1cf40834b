"""Figures against the rate, a curve for each subject: in the terminal, or as a picture."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import plotext
from rich.console import Console
from rich.text import Text

from baton.bench.summary import Summary
from baton.extras import import_extra
from baton.terminal.text import one_line
from common.errors import SetupError

_PANELS: dict[str, Callable[[Summary], float | None]] = {
    "Within limits, %": lambda summary: 100 * summary["good_share"],
    "Output tokens a second": lambda summary: summary["output_tokens_per_second"],
    "First token p90, s": lambda summary: summary["ttft_s"] and summary["ttft_s"]["p90"],
    "Between tokens p90, s": lambda summary: summary["itl_s"] and summary["itl_s"]["p90"],
}
_MARKS = "ox+*#@"  # for a terminal without colour
_COLOURS = "blue", "red", "green", "magenta", "cyan", "yellow"
_RATE = "Requests a second"


def _curves(summaries: list[Summary], title: str) -> dict[str, tuple[list[float], list[float]]]:
    curves: dict[str, tuple[list[float], list[float]]] = {summary["name"]: ([], []) for summary in summaries}
    for summary in sorted(summaries, key=lambda summary: summary["rate"] or 0):
        if (value := _PANELS[title](summary)) is not None:
            rates, values = curves[summary["name"]]
            rates.append(summary["rate"] or 0)
            values.append(value)
    return curves


def _has_rates(summaries: list[Summary]) -> bool:
    """With only one, there are bars in place of curves."""
    return len({summary["rate"] for summary in summaries}) > 1


def print_curves(console: Console, summaries: list[Summary]) -> None:
    plotext.main().clear_figure()
    plotext.limit_size(False, False)
    plotext.plot_size(min(console.width, 140), 28)
    plotext.subplots(2, 2)
    plotext.theme("clear")
    for number, title in enumerate(_PANELS):
        panel = plotext.subplot(number // 2 + 1, number % 2 + 1)
        panel.title(title)
        curves = _curves(summaries, title).values()
        for index, (rates, values) in enumerate(curves):
            mark, colour = _MARKS[index % len(_MARKS)], _COLOURS[index % len(_COLOURS)]
            if values and _has_rates(summaries):
                panel.plot(rates, values, marker="braille", color=colour)
                panel.scatter(rates, values, marker=mark, color=colour)
            elif values:
                panel.bar([index + 1], values, marker=mark, color=colour, width=0.5)
        panel.ylim(0, max((value for _, values in curves for value in values), default=0) or 1)
        if _has_rates(summaries):
            panel.xlabel(_RATE)
        else:
            panel.xticks([])
    console.print(Text.from_ansi(plotext.build()), soft_wrap=True)
    for index, name in enumerate(dict.fromkeys(summary["name"] for summary in summaries)):
        console.print(f"{_MARKS[index % len(_MARKS)]} {one_line(name)}", style=_COLOURS[index % len(_COLOURS)])


class Picture:
    def __init__(self, path: Path) -> None:
        """Whatever can go wrong does so now, before the load is sent."""
        self._path = path
        self._figure: Any = import_extra("matplotlib.figure", "plot", "--plot").Figure((10, 7), layout="constrained")
        if path.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise SetupError(f"--plot writes .png, .svg or .pdf, not {path}.")

    def draw(self, summaries: list[Summary]) -> None:
        for title, axes in zip(_PANELS, self._figure.subplots(2, 2).flat, strict=True):
            for index, (name, (rates, values)) in enumerate(_curves(summaries, title).items()):
                style = {"label": name.replace("$", r"\$"), "color": f"C{index}"}
                if _has_rates(summaries):
                    axes.plot(rates, values, marker="o", clip_on=False, **style)
                else:
                    axes.bar_label(axes.bar([index], values or [0], **style), fmt="{:.3g}")
            axes.set(title=title, ylim=(0, 1.1 * axes.dataLim.ymax if axes.dataLim.ymax > 0 else 1))
            if _has_rates(summaries):
                axes.set_xlabel(_RATE)
            else:
                axes.set(xticks=[], xlim=(-1, len(summaries)))
            axes.set_axisbelow(True)
            axes.grid(alpha=0.3)
        self._figure.legend(*self._figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
        self._figure.savefig(self._path)
