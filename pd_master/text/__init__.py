"""Text to token ids and back. Only the master does either; the nodes see only ids."""
