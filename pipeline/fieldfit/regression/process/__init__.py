"""A Gaussian process over many columns, tuned by leave-one-out (LOO) prediction.

Its covariances, gradients and factorizations follow the array, NumPy or CuPy.
"""
