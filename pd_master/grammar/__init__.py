"""Structured output: building a request's grammar, and checking that a node can enforce it."""
