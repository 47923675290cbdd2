"""Distributions of y given x on numeric columns: their queries, and their values on a grid.

Nothing here knows of tables, column names or dates. Start with `base`.
"""
