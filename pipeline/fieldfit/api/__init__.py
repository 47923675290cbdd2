"""The public facades: `fit`, `Density` and `Posterior`."""
