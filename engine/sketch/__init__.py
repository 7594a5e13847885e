"""The bounding space, and the few bytes per row that bound a distance before its leaf is read.

`space` maps rows and queries to points. `grid` sketches keep every axis, and serve few dimensions
and the metrics that cannot be rotated. `principal` sketches keep the leading principal axes.
"""
