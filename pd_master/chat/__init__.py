"""Renders a conversation as a prompt, and parses the output into reasoning, content and tool calls."""
