"""Plots the learning curves of several runs."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from ..engine.run_summary import RunSummary
from .figure_grid import create_figure_grid
from .fonts import apply_font_fallback


def draw_learning_curves(summaries: Mapping[str, RunSummary]) -> Figure:
    figure, (loss_axes, ap_axes) = create_figure_grid(2, columns=2, width=6)
    lines = []
    for index, summary in enumerate(summaries.values()):
        for axes, curve, style in ((loss_axes, summary.loss_curve, ".-"), (ap_axes, summary.ap_curve, "o-")):
            (line,) = axes.plot([step for step, _ in curve], [value for _, value in curve], style, color=f"C{index}")
        lines.append(line)
    loss_axes.set(title="Training loss", xlabel="step", ylabel="total_loss")
    ap_axes.set(title="Validation AP", xlabel="step", ylabel="AP")
    # The labels are set afterwards, since matplotlib omits those that start with an underscore.
    for text, name in zip(loss_axes.legend(lines, ["-"] * len(lines)).get_texts(), summaries, strict=True):
        text.set_text(name)
        apply_font_fallback(text)
    return figure
