"""For each route that generates: how its body becomes a `GenerationRequest`, and how deltas become its reply."""
