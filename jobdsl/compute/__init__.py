"""Numba kernels over NumPy arrays: factorizing, sorting, grouped reductions, windows and searches.

Null is NaN for floats and the type's minimum for integers. This package imports no other jobdsl module except `errors`,
and imports Numba only when there is enough work to justify the cost.
"""
