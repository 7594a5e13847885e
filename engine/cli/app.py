"""The list of commands, and how a run ends."""

import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import engine
from engine.cli import changing, comparing, demo, inspecting, jobs, listing, pairs, querying, updating
from engine.cli.metrics import FUNCTION, FunctionName, load_function
from engine.cli.terminal import say
from engine.system import console

FAILED = 1
SIGNALLED = 128
"""Plus the signal's number, as shells report it."""

# The root of the parser's errors is Click's in older releases of Typer, and Typer's own in newer ones.
_Misuse: Any = [kind for kind in typer.BadParameter.__mro__ if hasattr(kind, "format_message")][-1]

# The engine words its advice for Python.
_ADVICE = {
    r"Ask to overwrite it": "Add --overwrite",
    r"cast the rows first with \.astype\('(\w+)'\)": r"add --dtype \1",
    r"Pass exist_ok=True": "Add --exist-ok",
    r"Use upsert with keys= alone": "Use --upsert, with keys and no ids,",
    r"Use upsert": "Use --upsert",
    r"upsert needs ids= or keys=": "--upsert needs --id-column or --key-column",
    r"(?<=with )columns= \(--columns\)": "--columns",
    r"ids=, keys= or attributes= \((--[^)]*)\)": r"\1",
    r"(?<=uild it with )keys=": "--key-column",
    r"(?<=uild it with )attributes=": "--attributes",
    r"missing='drop' or 'mean' \(--missing\)": "--missing drop or --missing mean",
    r"scales=other\.info\.scales": "--scales, as `info --json` gives them for the other",
    r"metric_params=other\.info\.metric_params": "--metric-param, as `info --json` gives it for the other",
    r'metric_params=\{"VI": matrix\}': "--metric-param VI=FILE",
    r"metric_params": "--metric-param",
    r"engine\.open\(path, metric=function\)": "nearpage --function FILE.py:NAME COMMAND",
    r"leave metric= out": "leave --function out",
    r'tree="(\w+)"': r"--tree \1",
}

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

_PANELS = {
    "Start": (demo.demo, comparing.compare, changing.build, changing.create, demo.warmup),
    "Search": (querying.query, pairs.join, pairs.graph, listing.count, listing.select, querying.explain),
    "Whole jobs": (jobs.duplicates, jobs.dbscan),
    "Change": (changing.add, updating.update, changing.delete, changing.compact, changing.backup),
    "Inspect": (inspecting.info, inspecting.verify, inspecting.export),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    function: FunctionName = None,
) -> None:
    """Exact nearest-neighbour and radius search on data larger than memory."""
    if version:
        print(f"nearpage {engine.__version__}")
        raise typer.Exit
    FUNCTION.set(None if function is None else load_function(function))
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    console.accept_any_text()
    with console.unwinding_on_signals() as received, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: say(f"nearpage: warning: {message}")
        try:
            status = _run(arguments)
        except BaseException:
            # A library that is interrupted may raise an error of its own instead.
            if not received:
                raise
        console.drop_unwritable_output()
        return SIGNALLED + received[0] if received else status


def _run(arguments: Sequence[str] | None) -> int:
    command = typer.main.get_command(app)
    try:
        status: int = command.main(arguments, "nearpage", standalone_mode=False) or 0
        sys.stdout.flush()
        return status
    except _Misuse as error:
        complaint, status = error.format_message(), error.exit_code
    except engine.EngineError as error:
        complaint, status = _in_options(str(error)), FAILED
    except OSError as error:
        if console.is_closed_pipe(error):
            return FAILED
        named = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        complaint, status = named or _in_options(str(error)), FAILED
    except MemoryError:
        complaint, status = "Out of memory. Lower --memory, -k or --radius.", FAILED
    say(f"nearpage: {' '.join(complaint.splitlines())}")
    return status


def _in_options(message: str) -> str:
    for phrase, replacement in _ADVICE.items():
        message = re.sub(phrase, replacement, message)
    return message
