"""Triton kernels. Each gives a row the same bits in any batch: its sums run in an order that only the model decides.

No mask is made by comparing a scalar, which Triton's interpreter broadcasts wrongly.
"""
