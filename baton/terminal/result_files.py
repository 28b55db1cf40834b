"""Where `baton bench`, `plan` and `profile` write their results: the terminal, a JSON file and a plot."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console

from baton import __version__
from baton.terminal.charts import Chart, ChartImage
from baton_common.errors import SetupError


class BenchReportFiles:
    def __init__(self, json_file: Path | None, plot_file: Path | None = None) -> None:
        """Checks the paths before the work begins, so that no run is lost to a wrong one."""
        self._json_file = json_file
        self._json_to_stdout = str(json_file) == "-"
        self._plot = ChartImage(plot_file) if plot_file else None
        self._began = datetime.now(UTC)
        self.console = Console(stderr=self._json_to_stdout, markup=False, emoji=False, highlight=False)
        for file in filter(None, [plot_file, None if self._json_to_stdout else json_file]):
            if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
                raise SetupError(f"Cannot write {file}: it must be a writable file in a folder that exists.")

    def save(self, format_version: int, content: dict[str, Any], chart: Chart | None = None) -> None:
        time = self._began.isoformat(timespec="seconds")
        document = {"version": format_version, "baton_version": __version__, "time": time, **content}
        text = json.dumps(document, indent=2, default=str)
        try:
            if self._json_to_stdout:
                print(text)
            elif self._json_file:
                self._json_file.write_text(text + "\n")
            if self._plot and chart:
                self._plot.draw(chart)
        except OSError as error:
            raise SetupError(f"Cannot write the results: {error.strerror}.") from error
