"""Frames: maps from the data's units onto the unit box, where the lattice lies.

`frame`, `axis_transform` and `cdf_transform` are the records, for one fit or a batch (`batching`).
`candidates` fits the frames of a batch of datasets, from the parts in `estimation`, and
`transformed_rows` bins the rows in them.
"""
