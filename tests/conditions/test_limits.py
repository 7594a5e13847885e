"""A condition reaches nothing but its row, and takes bounded memory and no other thread's time."""

import os
import signal
import subprocess
import sys
import threading
import time

import duckdb
import pytest

from engine import InvalidInputError
from engine.conditions import condition, database, functions

COLUMNS = {"a": [1, 2], "s": ["x" * 100, "y"]}


def nested(template, depth, inside="s"):
    for _ in range(depth):
        inside = template.format(inside)
    return inside


@pytest.mark.parametrize(
    "expression",
    [
        "repeat('x', 400000000 + a)",
        "repeat(s, 4000000)",
        "repeat(repeat(repeat(s, a), a), a)",
        "rpad(s, 2000000000, 'x')",
        "range(a * 1000000000)",
        "generate_series(0, 10000000000)",
        "printf('%2000000000d', a)",
        "printf('%*d', 2000000000, a)",
        "format('{:{}}', a, 2000000000)",
        "list_resize([a], 1000000000)",
        "list_reduce(range(40)::varchar[], lambda x, y: x || x)",
        "list_transform(range(30000), lambda n: range(30000))",
        "null::int[99999][99999]",
        "damerau_levenshtein(repeat('x', 30000), repeat('y', 30000))",
        "regexp_matches(repeat(s, 2000), '(x.{0,500}){2}y')",
        nested("replace({}, 'x', 'xxxxxxxxxx')", 9),
        nested("hex({})", 30),
        nested("[{}]::varchar", 40),
        nested("list_transform([{}], lambda t: t || t)[1]", 40),
        nested("nullif({}, 'z')", 40),
        nested("fmod({}, 2)", 40, "a"),
        nested("case {} when 1 then 2 when 2 then 1 end", 40, "a"),
    ],
    ids=lambda text: text[:40],
)
def test_what_could_exhaust_memory_is_refused(rows, expression):
    with pytest.raises(InvalidInputError):
        rows(COLUMNS, f"{expression} is null")


@pytest.mark.parametrize(
    "call",
    [
        "json_serialize_plan('select current_setting(''home_directory'')::int')",
        "'threads'.current_setting()",
        "system.main.current_setting('threads')",
        "list_aggregate([a], 'histogram')",
        "version()",
        "getvariable('x')",
        "sleep_ms(1)",
    ],
)
def test_only_listed_functions_are_called(rows, call):
    with pytest.raises(InvalidInputError, match=r"not among the functions|syntax error"):
        rows(COLUMNS, f"{call} is null")


def test_no_listed_function_depends_on_more_than_its_arguments():
    (unstable,) = database.ask(r"""
        select list(function_name) from duckdb_functions() where has_side_effects or stability = 'VOLATILE'
        or regexp_matches(macro_definition, '(?i)\bcurrent_|\b(now|random|getvariable)\(')
    """)
    assert "random" in unstable
    assert functions.ALLOWED.isdisjoint(unstable)


def test_much_work_is_done_in_pieces_with_the_same_answer(rows, monkeypatch):
    columns, where = {"s": ["ab" * (n % 50) for n in range(400)]}, "len(repeat(s, 100)) = 9800"
    sessions = []
    monkeypatch.setattr(condition, "MOST_WORK", 100_000)
    monkeypatch.setattr(condition, "session", lambda: sessions.append(1) or database.session())
    assert rows(columns, where) == list(range(49, 400, 50))
    assert len(sessions) > 400 * 49 * 100 / 200_000


def test_a_pattern_is_not_matched_by_trying_every_way(rows):
    assert rows({"s": ["a" * 200, "a" * 200 + "b"]}, f"s like '{'%a_' * 20}%b'") == [1]


def test_a_running_condition_holds_up_no_other_thread(rows):
    answers = []
    with database.session():
        thread = threading.Thread(target=lambda: answers.append(rows(COLUMNS, "a > 1.25")))
        thread.start()
        thread.join(60)
        assert answers == [[1]]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_waits_for_conditions_and_the_child_has_its_own(rows):
    inside, order = threading.Event(), []

    def evaluate():
        with database.session():
            inside.set()
            while not database._gate.locked() and not order:
                time.sleep(0.001)
            order.append("condition")

    thread = threading.Thread(target=evaluate)
    thread.start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            order.append(rows(COLUMNS, "a < 1.75"))
        finally:
            os._exit(order != ["condition", [0]])
    order.append("fork")
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_stops_a_condition():
    script = """if True:
        import signal, threading
        from tests.conditions.conftest import passing_rows

        columns = {"s": ["x" * 500] * 100_000}
        passing_rows(columns, "s = ''")
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        try:
            passing_rows(columns, "levenshtein(s, repeat('y', 20000)) > 0")
        except KeyboardInterrupt:
            print("stopped", len(passing_rows(columns, "s > ''")))
    """
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120).split() == [
        b"stopped",
        b"100000",
    ]


def test_a_fault_inside_duckdb_spoils_no_later_condition(rows):
    with pytest.raises(database.ConditionError), database.session():
        database._database().close()
        raise duckdb.FatalException("database has been invalidated")
    assert rows(COLUMNS, "a > 1.125") == [1]
