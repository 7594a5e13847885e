"""An index in shards, built and searched by the workers of a Dask cluster.

    index = engine.distributed.build("rows.idx", ["a.npy", "b.npy"], client=client, shards=8)
    distances, ids = index.search(queries, k=10)

Read in this order:

    folder.py     the directory, its manifest, and publishing a build
    cluster.py    all that is asked of Dask
    inputs.py     an input as ranges of rows that workers read by themselves
    repeats.py    ids and keys that more than one shard holds
    building.py   the steps of a build
    shards.py     the shards that a worker keeps open, and what it runs on them
    merging.py    the shards' answers as one
    index.py      the handle

Dask is imported when a cluster is first needed: `is_sharded`, `info`, `shard_paths` and `verify` need none.
"""

from engine.distributed.building import build
from engine.distributed.folder import MissingShardError, is_sharded, shard_paths
from engine.distributed.index import ShardedIndex, open
from engine.distributed.shards import ShardedInfo, info, verify

__all__ = [
    "MissingShardError",
    "ShardedIndex",
    "ShardedInfo",
    "build",
    "info",
    "is_sharded",
    "open",
    "shard_paths",
    "verify",
]
