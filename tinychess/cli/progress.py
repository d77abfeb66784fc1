"""A progress bar on standard error. If that is not a terminal, only the notes are written."""

from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tinychess.reports.trials import VALIDATION_RATE_KEYS

if TYPE_CHECKING:
    from tinychess.games.import_statistics import ImportCounts


def describe_scores(row: Mapping[str, float]) -> str:
    rates = [f"{key.replace('_', ' ')} {row[key]:.1%}" for key in VALIDATION_RATE_KEYS if key in row]
    return ", ".join([f"validation loss {row['validation_loss']:.4f}", *rates])


class ProgressBar:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._progress = Progress(
            BarColumn(24),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )
        self._task_id = self._progress.add_task("starting", total=1)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def update(self, fraction: float, description: str) -> None:
        self._progress.update(self._task_id, completed=fraction, description=description)

    def print_note(self, text: str) -> None:
        self._progress.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def show_reading(self, counts: "ImportCounts") -> None:
        self.update(0, f"{counts.read:,} games read, {counts.kept:,} kept")

    def show_step(self, row: Mapping[str, float]) -> None:
        moves_per_second = row["moves"] / row["step_seconds"]
        self.update(row["progress"], f"step {row['step']:,}, loss {row['loss']:.4f}, {moves_per_second:,.0f} moves/s")

    def print_validation(self, row: Mapping[str, float]) -> None:
        self.print_note(f"step {row['step']:,} ({row['seconds']:.0f} s): {describe_scores(row)}")
