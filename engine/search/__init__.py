"""The compiled search, which both trees and every kind of query share. `engine.planning` calls it.

driver.py      takes some queries through one segment
finding/       finds the rows that may be wanted: the *candidates*
measuring.py   reads a candidate's leaf, measures it, and keeps it if it is a hit
query.py       one query's state, made of that in the five files below
  hits.py, reach.py, probe.py, allowance.py, admission.py
task.py        what is asked
watch.py       lets a long call be interrupted
"""
