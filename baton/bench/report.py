"""Where the results go."""

import json
import os
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

from baton import __version__
from baton.bench.curves import Picture, print_curves
from baton.bench.settings import LoadSettings
from baton.bench.summary import Summary
from baton.bench.table import print_table
from common.errors import SetupError
from common.latency import Limits

FORMAT_VERSION = 1


class Report:
    def __init__(self, json_file: Path | None, plot_file: Path | None) -> None:
        """It is made before the load is sent, so that no run is lost to a wrong path."""
        self._json_file = json_file
        self._json_to_stdout = str(json_file) == "-"
        self._picture = Picture(plot_file) if plot_file else None
        self._began = datetime.now(UTC)
        for file in filter(None, [plot_file, None if self._json_to_stdout else json_file]):
            if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
                raise SetupError(f"Cannot write {file}: it must be a writable file in a folder that exists.")

    def write(self, load: LoadSettings, limits: Limits, summaries: list[Summary]) -> None:
        console = Console(stderr=self._json_to_stdout, markup=False, emoji=False, highlight=False)
        document = {
            "version": FORMAT_VERSION,
            "baton_version": __version__,
            "time": self._began.isoformat(timespec="seconds"),
            "load": load.describe(),
            "limits": asdict(limits),
            "results": summaries,
        }
        text = json.dumps(document, indent=2, default=str)
        print_table(console, summaries)
        try:
            if self._json_to_stdout:
                print(text)
            elif self._json_file:
                self._json_file.write_text(text + "\n")
            if self._picture:
                self._picture.draw(summaries)
        except OSError as error:
            raise SetupError(f"Cannot write the results: {error.strerror}.") from error
        if len(summaries) > 1:
            print_curves(console, summaries)
