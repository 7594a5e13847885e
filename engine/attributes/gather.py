"""Columns for given ids, gathered from the tables of several parts."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from engine.arrays import IntArray
from engine.attributes.buffers import arrow_integers
from engine.attributes.schema import concatenate, conform
from engine.attributes.table import Reads, Table


def gather(tables: Sequence[Table], schema: pa.Schema, ids: IntArray) -> tuple[pa.RecordBatch, Reads]:
    """The columns of `ids`, null for those in no table, and the blocks needed, numbered across the tables.

    The tables come newest first. Of the copies of an id only the newest can be live, so deletions
    need not be consulted.
    """
    batches = []
    reads: Reads = []
    sources = np.full(len(ids), -1)
    wanted = np.arange(len(ids))
    first_block = gathered = 0
    for table in tables:
        if not len(wanted):
            break
        places, batch, table_reads = table.fetch(ids[wanted])
        if len(places) == len(ids) and not reads:
            return conform(batch, schema, len(ids)), table_reads
        reads += [(wanted[owners], blocks + first_block) for owners, blocks in table_reads]
        first_block += table.blocks
        if len(places):
            batches.append(conform(batch, schema, len(places)))
            sources[wanted[places]] = np.arange(gathered, gathered + len(places))
            gathered += len(places)
            wanted = (sources < 0).nonzero()[0]
    if not batches:
        return conform(None, schema, len(ids)), reads
    return concatenate(batches).take(arrow_integers(sources, sources >= 0)), reads


def count_blocks(reads: Reads, offsets: IntArray) -> tuple[IntArray, int]:
    """The distinct blocks that each run of ids between two offsets needed, and the distinct blocks in all."""
    queries = len(offsets) - 1
    blocks = np.concatenate([blocks for _, blocks in reads]) if reads else np.empty(0, np.int64)
    if not len(blocks):
        return np.zeros(queries, np.int64), 0
    total = len(_distinct(blocks))
    if queries == 1:
        return np.array([total]), total
    query_of = np.arange(queries).repeat(np.diff(offsets))
    stride = blocks.max() + 1
    pairs = _distinct(query_of[np.concatenate([owners for owners, _ in reads])] * stride + blocks)
    return np.bincount(pairs // stride, minlength=queries), total


def _distinct(values: IntArray) -> IntArray:
    # Several times quicker than np.unique, which hashes.
    ordered = np.sort(values)
    first = np.ones(len(ordered), np.bool_)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return ordered[first]
