"""Batched array operations that know nothing of lattices."""
