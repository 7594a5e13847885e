"""An index as a directory that changes atomically: an LMDB catalog over immutable files.

Read in this order:

    folder.py       the names in the directory, and the removal of litter
    manifest.py     what the catalog says, and its bytes
    entries.py      the same as LMDB entries; the note and the spare copy
    lmdb_file.py    reads the LMDB file, without a lock
    database.py     writes it
    edits.py        changed attributes that are in the catalog
    part.py         a segment with its table, patches and deletions
    filtering.py    which rows of a part pass a filter
    pending.py      rows that are in the catalog and in no segment yet
    snapshot.py     one state of the index, and all that a query asks of it
    groups.py       numbers the values of an attribute, for group_by
    opening.py      opens the files that a manifest names
    commits.py      reading the latest commit, and making the next
    store.py        a handle: its snapshot and its transactions
    draft.py        the changes of one transaction
    intake.py       checks incoming rows, and gives them ids and columns
    updating.py     checks the arguments of update
    merging.py      when segments and patches are made and merged
    export.py       reads every live row
    writing.py      new files
    publishing.py   room for a build, and the rename that makes a new path appear
    create.py       building, overwriting and backing up
    check.py        verify
"""

from engine.catalog.check import Report, verify
from engine.catalog.create import create_index
from engine.catalog.part import Part
from engine.catalog.snapshot import Selection, Snapshot
from engine.catalog.store import Store

__all__ = ["Part", "Report", "Selection", "Snapshot", "Store", "create_index", "verify"]
