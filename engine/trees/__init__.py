"""What the trees share.

`nodes` (the layout) and `interface` (what a tree fills in) lie below engine.ctree and engine.vptree.
`dispatch` lies above them, and is the only code that asks which tree it has.
"""
