"""Which settings a regression takes: a fit with categorical columns or more than two x."""

MAX_LATTICE_X, MAX_X = 2, 64
REGRESSION_SETTINGS = frozenset({
    "x", "y", "categorical", "read", "where", "derive", "counts", "weights", "log_weights",
    "bounds", "outside", "periodic", "resolution", "atoms", "discrete", "seed",
})  # fmt: skip
"""Any other setting must have its default, since it describes a lattice or its likelihood."""
