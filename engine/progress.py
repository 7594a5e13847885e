"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from engine.errors import InvalidInputError

OnProgress = Callable[[str, int, int | None], None]
"""Takes a stage's name, the rows done, and the total if it is known."""


@contextmanager
def reporting(progress: OnProgress | bool | None) -> Iterator[OnProgress | None]:
    """The caller's own function, or for True one that draws a bar per stage on a terminal."""
    if progress is None or progress is False:
        yield None
    elif progress is True:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress, TaskID

        console = Console(stderr=True)
        console.quiet = not console.is_terminal  # Rich 13 ends even a hidden bar with a blank line
        columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
        stages: dict[str, TaskID] = {}
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        ) as bars:

            def report(stage: str, done: int, total: int | None) -> None:
                if stage not in stages:
                    stages[stage] = bars.add_task(stage, total=total)
                bars.update(stages[stage], completed=done, total=total)

            yield report
    elif callable(progress):
        yield progress
    else:
        raise InvalidInputError(
            f"progress must be True, None or a function of (stage, done, total), not {progress!r}"
        )
