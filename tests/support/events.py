"""Server-sent events, read by the standard's rules."""

import json
from typing import NamedTuple


class Event(NamedTuple):
    id: str | None
    name: str | None
    data: str

    @property
    def json(self):
        return json.loads(self.data)


def parse_events(lines):
    """An event counts once its blank line has come."""
    fields = {}
    for line in lines:
        if line:
            name, _, value = line.partition(":")
            fields[name] = value.removeprefix(" ")
            continue
        if "data" in fields:
            yield Event(fields.get("id"), fields.get("event"), fields["data"])
        fields = {}


def events_of(http, path, body, after=None, **headers):
    with http.stream("POST", path, json=body, headers=headers | ({"Last-Event-ID": after} if after else {})) as reply:
        if reply.status_code != 200:
            reply.read()
            reply.raise_for_status()
        yield from parse_events(reply.iter_lines())
