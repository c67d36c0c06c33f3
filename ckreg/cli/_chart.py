"""The rows of a profile, and their chart."""

import importlib.util
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ckreg._errors import ArgumentError
from ckreg.files._writing import saving

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_MOST_BARS = 30
_MOST_PROBLEMS = 100
_CHOSEN, _OTHER, _WRONG, _INK = "#1f6fc4", "#b4bcc6", "#c0392b", "#30363d"


class Row(msgspec.Struct):
    instance: str
    k_batch: int
    chosen: bool  # by the factory, for this k_batch
    seconds: float | None = None  # a wrong result is not timed
    tflops: float | None = None
    gbps: float | None = None
    largest_error: float | None = None
    fault: str | None = None
    speedup: float | None = None  # over the vendor plugin's best

    @property
    def is_vendor(self) -> bool:
        return self.instance.startswith("vendor/")


def check_chart(path: Path) -> None:
    """What would otherwise fail only after the wait."""
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(f"--plot is {path}; its name must end in {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise ArgumentError(f"--plot is {path}, but there is no folder {path.parent}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ArgumentError("--plot needs matplotlib, which is not installed")


def draw_chart(path: Path, rows: list[Row], title: str) -> None:
    """One bar for each row, the fastest longest and on top."""
    from matplotlib.figure import Figure

    shown = [row for i, row in enumerate(rows) if i < _MOST_BARS or row.chosen or row.fault]
    has_flops = any(row.tflops for row in rows)
    speeds = [(row.tflops if has_flops else row.gbps) or 0 for row in shown]
    splits = len({row.k_batch for row in rows}) > 1

    figure = Figure(figsize=(8.5, 1.2 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        range(len(shown)), speeds, 0.72, color=[_CHOSEN if row.chosen else _OTHER for row in shown]
    )
    labels = axes.bar_label(bars, list(map(_label, shown)), padding=4, fontsize=9)
    for row, label in zip(shown, labels, strict=True):
        label.set_color(_WRONG if row.fault else _CHOSEN if row.chosen else _INK)
    names = [row.instance + f"  k_batch {row.k_batch}" * splits for row in shown]
    axes.set_yticks(range(len(shown)), names, fontsize=9)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, 1.3 * max(speeds) or 1)
    left_out = f"; {len(rows) - len(shown)} slower not shown" if len(shown) < len(rows) else ""
    axes.set_xlabel(f"{'TFLOP/s' if has_flops else 'GB/s'} (longer is faster{left_out})")
    _save(figure, path, title)


def draw_sweep(path: Path, results: list[tuple[str, list[Row]]], title: str) -> None:
    """For each problem, a bar for the chosen instance and one for the vendor's."""
    from matplotlib.figure import Figure

    shown = results[:_MOST_PROBLEMS]
    has_flops = any(row.tflops for _, rows in shown for row in rows)
    chosen = [next((row for row in rows if row.chosen), None) for _, rows in shown]
    vendor = [next((row for row in rows if row.is_vendor), None) for _, rows in shown]

    figure = Figure(figsize=(9.5, 1.6 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for name, rows, shift, color in (
        ("chosen", chosen, -0.2, _CHOSEN),
        ("vendor", vendor, 0.2, _OTHER),
    ):
        if not (own := {i + shift: row for i, row in enumerate(rows) if row}):
            continue
        speeds = [(row.tflops if has_flops else row.gbps) or 0 for row in own.values()]
        bars = axes.barh(list(own), speeds, 0.38, color=color, label=name)
        texts = [
            _time(row) + (f", {row.speedup:.2f}x" if row.speedup and rows is chosen else "")
            for row in own.values()
        ]
        axes.bar_label(bars, texts, padding=4, fontsize=9, color=_INK)
    names = [textwrap.fill(name, 44, max_lines=2, placeholder=" ...") for name, _ in shown]
    axes.set_yticks(range(len(shown)), names, fontsize=9, parse_math=False)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, 1.25 * axes.get_xlim()[1])
    left_out = f"; {len(results) - len(shown)} more not shown" * (len(shown) < len(results))
    axes.set_xlabel(f"{'TFLOP/s' if has_flops else 'GB/s'} (longer is faster{left_out})")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _save(figure, path, title)


def _save(figure: "Figure", path: Path, title: str) -> None:
    (axes,) = figure.axes
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(title, fontsize=11, parse_math=False)
    with saving(path) as draft:
        figure.savefig(draft, dpi=110)


def _label(row: Row) -> str:
    return _time(row) + ", chosen" * (row.chosen and not row.fault)


def _time(row: Row) -> str:
    return "wrong result" if row.seconds is None else f"{row.seconds * 1e3:.3g} ms"
