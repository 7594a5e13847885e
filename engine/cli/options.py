"""Arguments that several commands share, and the reading of lists typed as text."""

import decimal
import json
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from engine.errors import InvalidInputError

MAX_K = 100_000_000

_COLUMNS, _TEXT, _OUTPUT = "Columns of a table", "Text files, where their first lines leave a doubt", "Output"


class UsageError(BadParameter):
    """Options that do not go together."""

    def format_message(self) -> str:
        return self.message


def _text(name: str, metavar: str, help: str, panel: str | None = None, *aliases: str) -> Any:
    return Option(name, *aliases, metavar=metavar, help=help, rich_help_panel=panel)


IndexPath = Annotated[Path, Argument(metavar="INDEX", help="The index, a folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Plot = Annotated[Path | None, _text("--plot", "FILE", "Also draw it, as .png, .svg or .pdf.")]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="By default, every core.")]
Memory = Annotated[str, _text("--memory", "SIZE", "The private memory that writing may use.")]
Cache = Annotated[str | None, _text("--cache", "SIZE", "Keep at most this much of the index in memory.")]
Timeout = Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for another writer.")]
Scheduler = Annotated[
    str | None, _text("--scheduler", "ADDRESS", "Work on shards, through the Dask scheduler at this address.")
]

Columns = Annotated[
    str | None, _text("--columns", "LIST", "The coordinates: names, or numbers from 1 (2-4,6).", _COLUMNS)
]
IdColumn = Annotated[str | None, _text("--id-column", "COLUMN", "Unique whole numbers from 0.", _COLUMNS)]
KeyColumn = Annotated[str | None, _text("--key-column", "COLUMN", "Unique names.", _COLUMNS)]
Attributes = Annotated[
    str | None, _text("--attributes", "LIST", "Columns to filter on and return.", _COLUMNS)
]
Missing = Annotated[
    str, _text("--missing", "POLICY", "For a row that lacks a coordinate: error, drop or mean.", _COLUMNS)
]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the first row is names.", rich_help_panel=_TEXT)
]
Separator = Annotated[str | None, _text("--separator", "CHAR", r"Between cells; \t is a tab.", _TEXT)]
Quote = Annotated[str | None, _text("--quote", "CHAR", 'Around cells: ", or none if quotes are text.', _TEXT)]
Skip = Annotated[int | None, _text("--skip", "N", "Lines above the header or the first row.", _TEXT)]
Decimal = Annotated[str | None, _text("--decimal", "CHAR", "The decimal mark: a point or a comma.", _TEXT)]

QueriesPath = Annotated[
    Path | None, Argument(metavar="QUERIES", help="A file of queries, read with the columns of the build.")
]
Vector = Annotated[str | None, _text("--vector", "LIST", 'One query, such as "1,2.5,3", instead of a file.')]
K = Annotated[int | None, Option("-k", "--k", metavar="N", min=1, max=MAX_K, help="How many; by default 10.")]
Radius = Annotated[float | None, Option(metavar="R", help="Every row at most this far, instead of -k.")]
Where = Annotated[str | None, _text("--where", "SQL", 'A condition on attributes, id or key: "year < 1990".')]
Params = Annotated[
    list[str] | None,
    _text(
        "--param", "NAME=VALUE", "Text for $NAME in --where, or NAME:=JSON for any value; repeat for more."
    ),
]
Strategy = Annotated[str, _text("--strategy", "NAME", "auto, best-first, mds, ads or ods.")]
Recall = Annotated[
    float | None, Option(metavar="SHARE", help="Find at least this share of the true answers, such as 0.95.")
]
MaxPages = Annotated[
    int | None, Option(min=1, metavar="N", help="Read no more pages for a query; nearer rows may be missed.")
]

Output = Annotated[
    Path | None, _text("--output", "FILE", "Write here, in the format that the suffix names.", _OUTPUT, "-o")
]
Keep = Annotated[
    str | None, _text("--keep", "COLUMNS", "Copy these columns of the queries to their hits.", _OUTPUT)
]
Stats = Annotated[Path | None, _text("--stats", "FILE", "Also write what each query read.", _OUTPUT)]
Format = Annotated[str | None, _text("--format", "NAME", "A format, such as jsonl, by name.", _OUTPUT)]


def given(options: dict[str, Any]) -> list[str]:
    """The names of the options that have a value."""
    return [name for name, value in options.items() if value is not None and value is not False]


def exactly_one(options: dict[str, Any]) -> None:
    if len(given(options)) != 1:
        *others, last = options
        raise UsageError(f"Give exactly one of {', '.join(others)} and {last}.")


def refuse_with(name: str, options: dict[str, Any]) -> None:
    """Refuse options that `name` would leave without effect."""
    if clashing := given(options):
        raise UsageError(f"{name} does not go with {' or '.join(clashing)}.")


def refuse_replacing(option: str, target: Path | None, others: dict[str, Path | None]) -> None:
    """`others` are files that must stay, each under the words that lead up to its name."""
    for words, other in others.items():
        if target and other:
            both_exist = target.exists() and other.exists()
            if target.samefile(other) if both_exist else target.resolve() == other.resolve():
                raise UsageError(f"{option} would replace {words}{other}. Choose another file.")


def text_options(
    header: bool | None, separator: str | None, decimal: str | None, quote: str | None, skip: int | None
) -> dict[str, Any]:
    """Arguments for `open_source` and `open_queries`. A tab is hard to type."""
    separator = "\t" if separator == r"\t" else separator
    return {"header": header, "separator": separator, "decimal": decimal, "quote": quote, "skip": skip}


def leave_warnings_to_description() -> None:
    """The lines printed after the last chunk say how a file was read, so a warning would only repeat it."""
    from engine.formats import GuessWarning, UnusedColumnsWarning

    warnings.simplefilter("ignore", UnusedColumnsWarning)
    warnings.filterwarnings("ignore", category=GuessWarning, module=r"engine\.formats")


def numbers(text: str, option: str) -> list[float]:
    """Numbers between commas or blanks, perhaps in the brackets that Python and NumPy print."""
    values = []
    # Never both, or decimal commas ("1,5 2,5") would pass for twice as many numbers.
    for item in text.strip().strip("[]()").split("," if "," in text else None):
        try:
            values.append(float(item))
        except ValueError:
            raise UsageError(f'{option}: {item!r} is not a number. Write them as in "1,2.5,3".') from None
    return values


def parameters(assignments: list[str] | None, *conditions: str | None) -> dict[str, Any] | None:
    """The values of `--param`. Text is never taken for anything else, unless it stands where a list must."""
    params: dict[str, Any] = {}
    if assignments and all(condition is None for condition in conditions):
        raise UsageError("--param gives a value to a condition. Add --where.")
    for assignment in assignments or ():
        if not (parts := re.fullmatch(r"\$?(\w+)(:?)=(.*)", assignment, re.DOTALL)):
            raise UsageError(f"--param takes NAME=VALUE or NAME:=JSON, not {assignment[:40]!r}.")
        name, is_json, text = parts.groups()
        if name in params:
            raise UsageError(f"--param gives {name} twice.")
        follows_in = re.search(rf"\bin\s*\${name}\b", " ".join(filter(None, conditions)), re.IGNORECASE)
        try:
            is_typed = is_json or (follows_in and text.startswith("["))
            params[name] = json.loads(text, parse_float=decimal.Decimal) if is_typed else text
        except ValueError, ArithmeticError, RecursionError:
            raise UsageError(f'--param {name}: {text[:40]!r} is not JSON, such as 4 or ["a", "b"].') from None
    return params or None


def lines_of(path: Path) -> list[str]:
    """The lines of a UTF-8 file that are not empty."""
    try:
        return list(filter(None, path.read_text("utf-8-sig").split("\n")))
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text. Give a text file with one item a line.") from None


def listed_ids(lists: list[str] | None, file: Path | None) -> list[int] | None:
    """The ids in some comma-separated lists and in a file of one a line. None if neither is given."""
    if lists is None and file is None:
        return None
    items = [item for each in lists or () for item in each.split(",")] + (lines_of(file) if file else [])
    ids = []
    for item in filter(None, map(str.strip, items)):
        whole = re.fullmatch(r"([0-9]{1,19})(\.0*)?", item)
        if not whole or int(whole[1]) >= 2**63:
            raise InvalidInputError(f"{item[:40]!r} is not an id. Ids are whole numbers from 0 below 2^63.")
        ids.append(int(whole[1]))
    return ids
