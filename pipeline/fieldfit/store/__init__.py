"""The zarr store of a sweep or of one fit. docs/stores.md describes the format.

- What a store holds: `schema`, `variables`, `labels`, and the zarr `metadata` built from them.
- Bytes on disk: `chunks` and `tables` for arrays; `codec` and `packs` for fits; `migrations`.
- Reading: `reader`.
- Writing: `run_arrays` on the workers; `scalar_table`, `writer` and `maintenance` on the driver,
  which holds the lock of `locking`; `save` for one fit.
- The x and y axes: `coverage` measures how well they suit a run, and `refinement` adapts them.
"""
