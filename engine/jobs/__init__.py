"""Whole jobs on an index's own rows: groups of duplicates, and DBSCAN.

Both are the *components* of the graph that joins rows within a radius, which is never listed. `members`
asks the search for a few of a row's neighbours, `linking` grows components from those, and `clustering`
takes one index or many shards through the steps.
"""
