"""Metrics, the request log, and the data behind the live page."""
