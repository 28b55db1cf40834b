"""Restarts what dies, and resizes a running cluster."""
