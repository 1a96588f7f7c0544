"""A comparison's table and its learning curves."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from detr2proj.visualization.figure_grid import create_figure_grid

from .rivalry import RELATIONS
from .trial import Result

Rows = dict[str, list[Result]]


def format_mean_and_deviation(values: Sequence[float], digits: int = 1) -> str:
    """Formats the mean of `values` and, for 2 or more values, the sample standard deviation."""
    return f"{np.mean(values):.{digits}f}" + (f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else "")


def _format_gate_range(gate_type: str, runs: list[Result]) -> str:
    """Formats the mean range (max - min) of the gate of each head over its inputs."""
    if gate_type not in runs[0].get("gates", {}):
        return ""
    return f"{np.ptp([run['gates'][gate_type] for run in runs], axis=-1).mean():.3f}"


def _count_decreasing_heads(runs: list[Result]) -> str:
    """Counts the self-attention gates whose least-squares slope with respect to R is negative."""
    if "self" not in runs[0].get("gates", {}):
        return ""
    slopes = np.array([run["gates"]["self"] for run in runs]) @ RELATIONS["self"].numpy()
    return f"{(slopes < 0).sum()} of {slopes.size}"


def format_table(rows: Rows) -> str:
    columns: dict[str, Callable[[list[Result]], str]] = {
        "AP": lambda runs: format_mean_and_deviation([run["AP"] for run in runs]),
        "AP with NMS": lambda runs: format_mean_and_deviation([run["AP with NMS"] for run in runs]),
        "AP50": lambda runs: format_mean_and_deviation([run["AP50"] for run in runs]),
        "Seeds": lambda runs: str(len(runs)),
        "Steps": lambda runs: str(runs[0]["steps"]),
        "Minutes": lambda runs: f"{np.mean([run['minutes'] for run in runs]):.1f}",
        "Lead": lambda runs: (
            format_mean_and_deviation([run["leads"][-1] for run in runs], 3) if "leads" in runs[0] else ""
        ),
        "Self range": partial(_format_gate_range, "self"),
        "Cross range": partial(_format_gate_range, "cross"),
        "Falling": _count_decreasing_heads,
    }
    columns = {name: format_cell for name, format_cell in columns.items() if any(map(format_cell, rows.values()))}
    lines = [["", *columns], ["---"] * (1 + len(columns))]
    lines += [[label, *(format_cell(runs) for format_cell in columns.values())] for label, runs in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw_curves(rows: Rows, title: str) -> Figure:
    """Plots AP by step, the score margin by layer and, for the last EASE row, the gates of each head and seed."""
    gated_labels = [label for label, runs in rows.items() if "gates" in runs[0]][-1:]
    gate_panels = [(label, gate_type) for label in gated_labels for gate_type in rows[label][0]["gates"]]
    figure, (ap_axes, margin_axes, *panels) = create_figure_grid(2 + len(gate_panels), columns=2, width=5)
    figure.suptitle(f"{title}: means, and the range over seeds", parse_math=False)
    for index, (label, runs) in enumerate(rows.items()):
        series = [(ap_axes, [step for step, _ in runs[0]["curve"]], [[ap for _, ap in run["curve"]] for run in runs])]
        if "leads" in runs[0]:
            series.append((margin_axes, [*range(1, 1 + len(runs[0]["leads"]))], [run["leads"] for run in runs]))
        for panel, x, y in series:
            panel.plot(x, np.mean(y, 0), "o-", color=f"C{index}", label=label.replace("$", r"\$"))
            panel.fill_between(x, np.min(y, 0), np.max(y, 0), color=f"C{index}", alpha=0.2)
    ap_axes.set(xlabel="step", ylabel="AP")
    ap_axes.legend(fontsize=8)
    margin_axes.set(xlabel="decoder layer", ylabel="top-1 minus top-2 score")
    margin_axes.locator_params("x", integer=True)
    for panel, (label, gate_type) in zip(panels, gate_panels, strict=True):
        curves = np.reshape([run["gates"][gate_type] for run in rows[label]], (-1, len(RELATIONS[gate_type])))
        panel.plot(RELATIONS[gate_type], curves.T, color="grey", alpha=0.4, linewidth=0.8)
        panel.plot(RELATIONS[gate_type], curves.mean(0), color="black", linewidth=2)
        panel.set(
            xlabel="R" if gate_type == "self" else "maximum IoU with a higher-scoring query",
            ylabel=f"{gate_type}-attention gate",
        )
        panel.set_title(f"{label}: each head, and their mean", fontsize=10, parse_math=False)
    return figure
