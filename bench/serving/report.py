"""Prints and plots results. As a program: python -m bench.serving.report RESULTS.json PLOT.svg"""

import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Results, Row, ShapeResults

_COLUMNS = {
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    "p99_tpot_ms": "p99 TPOT",
    "hit_rate": "hit rate",
    "missed_requests": "misses",
    "loaded_documents_per_batch": "docs loaded",
}
_UNITS = {
    "ttft_ms": "ms, less is better",
    "last_miss_ms": "ms, less is better",
    "requests_per_s": "requests/s",
    "tokens": "tokens",
}


def tables(results: Results) -> Iterator[str]:
    yield ", ".join(f"{name} {value}" for name, value in results.machine.items())
    for shape in results.shapes.values():
        yield f"\n# {shape.title}"
        if shape.pcie_bytes_per_s:
            yield f"PCIe: {statistics.median(shape.pcie_bytes_per_s) / 1e9:.1f} GB/s"
        for row in shape.rows.values():
            yield from _table(shape, row)
        for system, exact in shape.exact.items():
            yield f"{system}: loaded KV {'gave' if exact else 'DID NOT GIVE'} the same logprobs"
        for system, reason in shape.did_not_run.items():
            yield f"{system} did not run to the end: {reason}"


def _table(shape: ShapeResults, row: Row) -> Iterator[str]:
    rival = row.best_rival()
    first = next(iter(row.rounds.values()))[0]
    columns = [name for name in _COLUMNS if name in first and name != row.headline]
    with_pcie = bool(shape.pcie_bytes_per_s) and "loaded_bytes_per_s" in first
    yield f"\n{row.title} ({_UNITS[row.headline]})" + f"; the lead is over {rival}" * bool(rival)
    heads = [*(_COLUMNS[name] for name in columns), *["of PCIe"] * with_pcie]
    yield f"{'':26}{'median':>10}{'range':>20}{'lead':>7}" + "".join(f"{h:>12}" for h in heads)
    for system in row.rounds:
        values = row.values(system)
        cells = [row.median(system, name) for name in columns]
        if with_pcie:
            pcie = statistics.median(shape.pcie_bytes_per_s)
            cells.append(row.median(system, "loaded_bytes_per_s") / pcie)
        spread = f"{min(values):.2f}-{max(values):.2f}"
        lead = f"{row.lead(system, rival):.3f}" if rival else ""
        line = f"{system:26}{row.median(system):>10.2f} {spread:>19}{lead:>7}"
        yield line + "".join(f"{cell:>12.3f}" for cell in cells)


def plot(results: Results, file: Path) -> None:
    """One panel for each workload and shape. A bar is the median, and its line spans the rounds."""
    names = list(dict.fromkeys(name for shape in results.shapes.values() for name in shape.rows))
    if not names:
        return
    shapes = list(results.shapes.values())
    bars = [max(len(s.rows[name].rounds) for s in shapes if name in s.rows) + 3 for name in names]
    figure = Figure(figsize=(5.5 * len(shapes), 0.5 + 0.17 * sum(bars)), layout="constrained")
    panels = figure.subplots(len(names), len(shapes), squeeze=False, height_ratios=bars)
    for name, line in zip(names, panels, strict=True):
        for shape, panel in zip(shapes, line, strict=True):
            if name in shape.rows:
                _draw(panel, shape.rows[name], shape.title if name == names[0] else "")
            else:
                panel.set_axis_off()
    figure.suptitle(", ".join(f"{k} {v}" for k, v in results.machine.items()), fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvdepot"}):
        figure.savefig(file, metadata={"Date": None})


def _draw(panel: Axes, row: Row, heading: str) -> None:
    systems = sorted(row.rounds, key=row.median, reverse=row.less_is_better)
    medians = [row.median(system) for system in systems]
    below = [row.median(system) - min(row.values(system)) for system in systems]
    above = [max(row.values(system)) - row.median(system) for system in systems]
    colors = ["#1b6ca8" if "kvdepot" in system else "#a9b0b8" for system in systems]
    drawn = panel.barh(systems, medians, xerr=[below, above], color=colors, error_kw={"lw": 0.8})
    labels = [f"{each:,.0f}" if each >= 100 else f"{each:.1f}" for each in medians]
    panel.bar_label(drawn, labels, padding=3, fontsize=7)
    title = f"{row.title} ({_UNITS[row.headline]})"
    panel.set_title(f"{heading}\n\n{title}" if heading else title, fontsize=8, loc="left")
    panel.tick_params(labelsize=7, length=0, labelbottom=False)
    panel.margins(x=0.15)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


if __name__ == "__main__":
    saved = Results.load(Path(sys.argv[1]))
    print("\n".join(tables(saved)))
    plot(saved, Path(sys.argv[2]))
