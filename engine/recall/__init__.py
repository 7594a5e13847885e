"""A stated recall: learning, from exact answers to some of a user's queries, how far the others must go.

evidence.py  what assessed queries show, and the least effort that it justifies
drift.py     noticing that the queries have changed their nature
work.py      whether an effort is quicker than exact search
lessons.py   the learning itself, for streams and batches, on one index or on shards
plans.py     plans that make an effort, or assess
searches.py  `search` at a recall, on one index
own_rows.py  the graph and joins, whose queries are stored rows
"""
