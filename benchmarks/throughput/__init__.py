"""Tokens a second: of the engine, of other backends, and of the master's relay."""
