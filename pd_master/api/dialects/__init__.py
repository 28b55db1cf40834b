"""For each route that generates: its body as a `Question`, and the deltas as its reply."""
