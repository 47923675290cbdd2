"""The objective of the `log`, `sqrt` and `direct` parametrizations, which need constraints."""
