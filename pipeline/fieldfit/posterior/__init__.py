"""Draws from the posterior of a `FitResult`, and the bands that they give."""
