"""Workflows: many fits, planned from a file, run on Dask workers and kept in a store."""
