"""The values that the figure of a fit shows, as xarray. The modules in `plots` draw them."""
