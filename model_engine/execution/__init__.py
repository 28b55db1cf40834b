"""Loads a rank's shard of the model, and runs a batch through it."""
