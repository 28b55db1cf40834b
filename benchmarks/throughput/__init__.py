"""Tokens a second: of the engine, of other back ends, and of the master's relay."""
