"""Finding candidates. Each stage keeps its own state, and holds the next stage down.

descent.py, sweep.py   two ways through a tree; `strategies.py` orders a descent, and `seeds.py` recalls it
nearby.py, visits.py   with planes: which runs are nearest, and scanning only those
runs.py                scans the sketches of a run: grids itself, and bits by `tiles.py`
first_plane.py         starts on its planes; `cascade.py` goes on, and `sharing.py` counts their pages
packing.py             scans the planes of a thin filter's rows for a batch
screening.py           scans the rows themselves for a batch
"""
