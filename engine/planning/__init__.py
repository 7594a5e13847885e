"""Python's side of a search: it checks, decides and allocates, and `engine.search` does the rest.

request.py    what a caller asks, checked
routes.py     whether to go by the tree or straight to a filter's rows
tasks.py      a request as one task for each segment
workspace.py  working memory
plan.py       tasks, run over batches of queries on threads
radius.py     hits within a radius, whose number is not known beforehand
audit.py      `verify`'s search for every row
"""
