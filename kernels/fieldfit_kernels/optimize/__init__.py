"""Batched minimization of an objective: one loop, a line search and four search directions."""
