"""Several tokens of an answer in one step.

A step that is bound by memory computes a few more rows almost for free. So a drafter guesses how each log goes on, and
the step computes those tokens too. The runner still draws every token as it always does, and goes on to the next row
only if the draw equals the guess. A guess therefore decides when a token comes, and never which.
"""
