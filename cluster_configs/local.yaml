# This machine: a Dask worker for each visible GPU, or else for each core.
kind: local
device: auto
