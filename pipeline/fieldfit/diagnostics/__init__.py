"""Checks and summaries of a fit: its calibration on held-out rows, and its printed form."""
