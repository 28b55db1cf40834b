"""A conversation into a prompt, and an answer into its reasoning, its content and its tool calls."""
