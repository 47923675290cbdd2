"""Where tasks run: the cluster file, starting Dask, and supervising its workers."""
