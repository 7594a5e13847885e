"""Finding candidates. Each stage keeps its own state, and holds the next stage down.

descent.py, sweep.py   two ways through a tree; `strategies.py` orders a descent
runs.py                scans the sketches of a run
survivors.py           takes the rows that survive through their fine sketches
packing.py             scans a thin filter's rows for a batch, in the tree
screening.py           the same without the tree
budgets.py             spends `max_pages`
"""
