"""How much room a prompt's choices wait for. The master and the nodes must agree on it."""


def awaited_width(choices: int, max_sequences: int) -> int:
    """Choices that start together share one reading of their prompt, so they wait for room together.

    But queues are served in order, and all behind them would wait for a node to empty. So many choices
    start once a quarter of the node is free, and those that find no room then follow in turns.
    """
    return min(choices, max(1, max_sequences // 4))
