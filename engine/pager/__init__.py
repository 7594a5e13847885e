"""Blocks on disk: their sizes, checksums, writing, mapping, reading ahead and counting.

A *block* is M bytes of a file and a *page* is what one block holds. Pages are numbered from 0.
"""
