"""`berth simulate --jobs`: what would this policy have done with those jobs?"""

import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from cluster.explain import terminal
from cluster.explain.section import duration
from cluster.simulate.history import jobs, playback, report, summary
from cluster.simulate.history.figures import Totals
from cluster.simulate.objects import Inventory
from cluster.simulate.scenario import Changes
from workers.config.errors import InputError
from workers.engine import SchedulerConfig

_REDRAW_EVERY, _LINE_EVERY = 0.2, 5.0


def check_report(page: Path, inputs: Iterable[Path | None]) -> None:
    if page.is_dir() or not os.access(page if page.exists() else page.parent / ".", os.W_OK):
        raise InputError(f"cannot write {page}: name another file with --report")
    for path in filter(None, inputs) if page.exists() else ():
        if path.exists() and page.samefile(path):
            raise InputError(f"--report would overwrite the input {path}")


def play(
    inventory: Inventory,
    config: SchedulerConfig,
    scheduler_name: str,
    changes: Changes,
    *,
    source: Path,
    checkpoint: float | None,
    page: Path,
    json: bool,
) -> None:
    history = jobs.read(source, inventory.note)
    gc.set_threshold(20_000)  # as in a replica
    with _progress(len(history)) as progress:
        played = playback.play(
            inventory, config, scheduler_name, changes, history, checkpoint, progress
        )
    totals = Totals.of(played)
    for note in played.notes:
        terminal.remark(note)
    if json:
        terminal.show_json(summary.as_json(played, totals))
    else:
        terminal.show(summary.as_sections(played, totals))
    try:
        page.write_text(report.render(played, totals, source.name), "utf-8", "replace")
    except OSError as error:
        raise InputError(f"cannot write {page}: {error.strerror}") from None
    terminal.remark(f"the report is in {page}")


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int, float], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    live = sys.stderr.isatty()
    columns = (BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
    bar = Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, disable=not live
    )
    task, due = bar.add_task("", total=total), 0.0

    def show(finished: int, played: float) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + (_REDRAW_EVERY if live else _LINE_EVERY)
            text = f"{finished:,} of {total:,} jobs have finished after {duration(played)}"
            if live:
                bar.update(task, completed=finished, description=text, refresh=True)
            elif finished:
                terminal.remark(text)

    with bar if live else nullcontext():
        yield show
