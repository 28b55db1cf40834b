"""The code blocks of `docs/clients.md`, pointed at a test's own server."""

import re
from pathlib import Path

_SECTIONS = dict(
    section.split("\n", 1) for section in (Path(__file__).parents[2] / "docs/clients.md").read_text().split("\n## ")[1:]
)
PYTHON_CLIENTS = [title for title, text in _SECTIONS.items() if "```python" in text]


def client_setup(title, url):
    """Returns the section's files by their paths in a home, and its last block."""
    text = _SECTIONS[title].replace("http://127.0.0.1:8000", url)
    files = dict(re.findall(r"In `~/(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL))
    return files, re.findall(r"```\w+\n(.*?)\n```", text, re.DOTALL)[-1]
