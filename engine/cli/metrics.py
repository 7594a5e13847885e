"""A metric's parameters, and a metric that is a function, as they are typed."""

import runpy
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from engine.cli.options import UsageError, numbers, refuse_with
from engine.errors import InvalidInputError

MetricParam = Annotated[
    str | None, Option(metavar="NAME=VALUE", help="p=3, period=10,7,inf, or VI=FILE with a matrix.")
]
FunctionName = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="The metric of an index that has a function as one.")
]

FUNCTION: ContextVar[Any] = ContextVar("function", default=None)
"""What `--function` named, for whichever command follows it."""


def load_function(text: str) -> Any:
    file, _, name = text.rpartition(":")
    if not Path(file).is_file():
        raise UsageError(f"--function takes FILE.py:NAME, and there is no file {file or text!r}.")
    try:
        function = runpy.run_path(file).get(name)
    except Exception as error:
        raise InvalidInputError(f"{file} raised {error!r}") from error
    if not callable(function):
        raise UsageError(f"--function: {file} defines no function {name!r}.")
    return function


def metric_settings(metric: Any, parameter: str | None, scales: str | None) -> dict[str, Any]:
    """The arguments of `build` that define its distance."""
    if FUNCTION.get():
        refuse_with("--function", {"--metric": metric})
    return {
        "metric": FUNCTION.get() or metric,
        "metric_params": None if parameter is None else _parameter(parameter),
        "scales": None if scales is None else numbers(scales, "--scales"),
    }


def _parameter(assignment: str) -> dict[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise UsageError(f"--metric-param takes NAME=VALUE, such as p=3; not {assignment[:40]!r}.")
    if name != "VI" or "," in text:
        return {name: numbers(text, "--metric-param")}
    from engine.formats import open_source

    return {name: [row for chunk in open_source(Path(text)).chunks() for row in chunk.vectors]}
