"""Formats a report as one HTML page, without scripts or external files."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from .graphics import draw_line_chart

_MAX_MATRIX_CLASSES = 25
_MAX_CURVE_POINTS = 500
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d0d7de }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25em .8em; border-bottom: 1px solid #e4e8ec; text-align: right }
th:first-child { text-align: left }
p, figcaption { overflow-wrap: anywhere }
figure { margin: 1em 0 }
.row { display: flex; flex-wrap: wrap; gap: 1em } .row figure { flex: 0 1 520px } figcaption span { margin-right: .8em }
.chart { font-size: 12px } .chart polyline { fill: none; stroke-width: 2 } .grid { stroke: #e4e8ec }
.annotated { width: 49%; max-height: 560px; margin-right: 1% }
.annotated rect { fill: transparent; stroke: currentColor; stroke-width: 2; vector-effect: non-scaling-stroke }
.annotated text { fill: currentColor; stroke: #000; stroke-width: .22em; stroke-linejoin: round; paint-order: stroke }
.correct { color: #00d26a } .unmatched { color: #ffc400 } .false { color: #ff5a5a } .warning { color: #b42318 }
"""
_ERROR_DESCRIPTIONS = {
    "class": "Class: the right box, with another class",
    "location": "Location: the right class, with an IoU from 0.1 to 0.5",
    "duplicate": "Duplicate: a second detection of an object",
    "background": "Background: any other false detection",
    "missed": "Missed: an object without any of these detections",
}

Report = dict[str, Any]


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"
    return "&ndash;" if value is None else escape(str(value))


def _shorten_path(path: str) -> str:
    return "/".join(Path(path).parts[-2:]) or path


def _format_table(headers: Iterable[Any], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["".join(f"<th>{_format_value(header)}</th>" for header in headers)]
    for first, *values in rows:
        lines.append(
            f"<th>{_format_value(first)}</th>" + "".join(f"<td>{_format_value(value)}</td>" for value in values)
        )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _format_confusions(report: Report) -> str:
    """Returns the confusion matrix. With many classes, it shows those with the most confusions."""
    counts = {(cell["actual"], cell["predicted"]): cell["count"] for cell in report["confusions"]}
    confusion_counts = Counter(dict.fromkeys(report["classes"], 0))
    for pair, count in counts.items():
        confusion_counts.update(dict.fromkeys(pair, count) if None not in pair and pair[0] != pair[1] else {})
    shown_names = dict(confusion_counts.most_common(_MAX_MATRIX_CLASSES))
    names = [name for name in report["classes"] if name in shown_names]
    rows = ["".join(f"<th>{escape(name)}</th>" for name in ("Label \\ detection", *names, "(none)"))]
    for actual in (*names, None):
        values = {predicted: counts.get((actual, predicted), 0) for predicted in (*names, None)}
        cells = [
            f'<td style="background:rgba({"26,127,55" if predicted == actual else "207,34,46"},'
            f'{0.6 * count / max(1, sum(values.values())):.2f})">{count or ""}</td>'
            for predicted, count in values.items()
        ]
        rows.append(f"<th>{escape(actual or '(none)')}</th>{''.join(cells)}")
    note = f"<p>The {len(names)} most confused classes. report.json has all.</p>" * (
        len(names) < len(report["classes"])
    )
    return f"{note}<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def _generate_summary(report: Report, metrics: dict[str, Report]) -> Iterator[str]:
    weights = (
        f"the weights {_shorten_path(report['weights'])}"
        if report["weights"]
        else f"the run after {report['steps']} steps"
    )
    yield "<h1>Evaluation report</h1>"
    yield f"<p>{report['images']} images of {escape(_shorten_path(report['data']))}, with {escape(weights)}.</p>"
    if count := report["training_images"]:
        yield f'<p class="warning">The model has trained on {count} of these images, so the scores are too high.</p>'
    for metric, scores in metrics.items():
        values = {name: value for name, value in scores.items() if name != "AP_per_class"}
        yield _format_table(["", *values], [[metric, *values.values()]])
    if curves := {name: points for name, points in report["learning_curves"].items() if points}:
        charts = (
            draw_line_chart({name: points[:: 1 + len(points) // _MAX_CURVE_POINTS]}, "step", name)
            for name, points in curves.items()
        )
        yield f'<h2>Learning curves</h2><div class="row">{"".join(charts)}</div>'
    if "classes" not in report:
        for scores in metrics.values():
            yield _format_table(["Class", "AP"], scores.get("AP_per_class", {}).items())


def _generate_analysis(report: Report, image_svgs: Sequence[str]) -> Iterator[str]:
    if report["best_threshold"] is None:
        yield "<h2>Classes</h2><p>No detection is correct, so there is no best threshold. The counts below use 0.5."
    else:
        yield f"<h2>Classes</h2><p>The best score threshold is <b>{report['best_threshold']:.3f}</b>, "
        yield f"with an F1 of {report['best_f1']:.2f}. The counts below use it."
    yield " A detection is correct if its class is right and its box has an IoU of at least 0.5.</p>"
    keys = ("objects", "detections", "correct", "precision", "recall", "best_threshold", "best_f1")
    classes = {name: row for name, row in report["classes"].items() if row["objects"] or row["detections"]}
    rows = [[name, report["AP_per_class"][name], *map(row.get, keys)] for name, row in classes.items()]
    yield _format_table(
        ["Class", "AP", *(key.replace("_", " ").capitalize().replace("f1", "F1") for key in keys)], rows
    )
    curves = {
        name: [(i / 100, y) for i, y in enumerate(row["precision_curve"])]
        for name, row in classes.items()
        if row["objects"]
    }
    yield f'<div class="row">{draw_line_chart(curves, "recall", "precision")}</div>'
    yield "<h2>Errors</h2><p>The cost is the AP50 that fixing one kind alone would gain, at any score.</p>"
    rows = [[_ERROR_DESCRIPTIONS[kind], row["count"], row["AP50_cost"]] for kind, row in report["errors"].items()]
    yield _format_table(["Kind", "Count", "AP50 cost"], rows)
    yield f"<h2>Confusion matrix</h2>{_format_confusions(report)}"
    yield "<h2>Worst images</h2><p>Left: the labels, yellow where not found. Right: the detections, red where false. "
    yield "Point at a box for its class.</p>"
    for image, image_svg in zip(report["worst_images"], image_svgs, strict=True):
        counts = f"{image['objects_not_found']} not found, {image['false_detections']} false"
        yield f"<figure>{image_svg}<figcaption>{escape(Path(image['file']).name)}: {counts}</figcaption></figure>"


def format_page(report: Report, metrics: dict[str, Report], image_svgs: Sequence[str]) -> str:
    """Returns the page. `metrics` has each evaluator's scores, and `image_svgs` the SVG of each of the worst images."""
    body = [
        *_generate_summary(report, metrics),
        *(_generate_analysis(report, image_svgs) if "classes" in report else ()),
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>Evaluation report</title><style>{_STYLE}</style></head><body>{''.join(body)}</body></html>\n"
    )
