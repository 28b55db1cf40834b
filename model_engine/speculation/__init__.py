"""Speculative decoding: several output tokens of a sequence in one step.

A step that is bound by memory computes a few more rows almost for free. So a drafter proposes how each sequence goes
on, and the step computes those draft tokens too. The model runner still samples every token as it always does, and goes
on to the next row only if the sample equals the draft. A draft therefore decides when a token comes, and never which.
"""
