"""The format page and the reference say what the code does."""

import ctypes
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import engine
from engine.info import Info
from engine.pager.geometry import SECTOR
from engine.segment.layout import Header
from engine.settings import METRIC_CODES, STORED_TYPES, TREES
from engine.sketch.model import SKETCHES

DOCS = Path(__file__).parents[2] / "docs"
TYPES = {ctypes.c_int64: "int64", ctypes.c_double: "float64"}


def header_table():
    section = (DOCS / "format.md").read_text("utf-8").split("\n## Header\n")[1].split("\n## ")[0]
    return re.findall(r"^\| (\d+) \| (\w+) \| `(\w+)` \| (.*) \|$", section, re.MULTILINE)


def fields_of(struct, start=0):
    for name, kind in struct._fields_:
        offset = start + getattr(struct, name).offset
        yield from [(offset, TYPES[kind], name)] if kind in TYPES else fields_of(kind, offset)


def test_the_header_has_the_documented_offsets():
    documented = [(int(offset), kind, name) for offset, kind, name, _ in header_table()]
    assert documented == [*fields_of(Header), (SECTOR - 8, "int64", "checksum")]


@pytest.mark.parametrize(
    ("field", "names"),
    [("tree", TREES), ("metric", METRIC_CODES), ("stored_type", STORED_TYPES), ("sketch", SKETCHES)],
)
def test_the_header_has_the_documented_codes(field, names):
    meanings = {name: meaning for _, _, name, meaning in header_table()}
    assert meanings[field] == ", ".join(f"{code} `{name}`" for code, name in enumerate(names))


def test_the_reference_names_the_whole_interface():
    code = " ".join(re.findall(r"`([^`]+)`", (DOCS / "reference.md").read_text("utf-8")))
    members = {name for name in vars(engine.Index) if not name.startswith("_")} - {"snapshot", "put"}
    calls = [engine.build, engine.open, *filter(callable, (getattr(engine.Index, name) for name in members))]
    arguments = {name for call in calls for name in inspect.signature(call).parameters} - {"self"}
    names = {*engine.__all__, *members, *arguments, *(field.name for field in dataclasses.fields(Info))}
    assert names - set(re.findall(r"\w+", code)) == set()
