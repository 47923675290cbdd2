"""Estimation of each part of an adaptive frame from the rows of a batch of datasets."""
