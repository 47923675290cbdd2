"""Figures. The drawing modules know only xarray objects, which `plots.data` builds from fits."""
