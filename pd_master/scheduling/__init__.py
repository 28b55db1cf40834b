"""Decides which nodes run each request, and what happens when one dies. It does no I/O."""
