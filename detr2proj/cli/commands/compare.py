"""Print a table of finished runs and the settings in which they differ, and plot their learning curves."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ...errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the OUTPUT_DIR of a training run")
    parser.add_argument(
        "--output", type=Path, default=Path("output/compare"), metavar="DIR", help="output directory for the plot"
    )


def run_command(args: Namespace) -> None:
    from tabulate import tabulate

    from ...engine.run_summary import read_run_summary
    from ...outputs import find_unused_paths
    from ...visualization.learning_curves import draw_learning_curves

    summaries = {str(directory): read_run_summary(directory) for directory in args.runs}
    rows = [
        (
            name,
            run.step_count,
            run.minutes,
            run.final_ap,
            run.final_ap50,
            max(dict(run.ap_curve).values(), default=math.nan),
        )
        for name, run in summaries.items()
    ]
    headers = ("run", "steps", "minutes", "AP", "AP50", "best AP")
    print(tabulate(rows, headers, floatfmt=".1f", disable_numparse=[0]), end="\n\n")

    settings = [_read_settings(Path(name)) for name in summaries]
    keys = sorted({key for run_settings in settings for key in run_settings} - {"OUTPUT_DIR"})
    values = {key: [str(run_settings.get(key, "")) for run_settings in settings] for key in keys}
    if differences := [(key, *row) for key, row in values.items() if len(set(row)) > 1]:
        print(tabulate(differences, ("setting", *summaries), disable_numparse=True, maxcolwidths=50), end="\n\n")

    (path,) = find_unused_paths(args.output / "learning_curves.png", ".png")
    draw_learning_curves(summaries).savefig(path)
    print(f"Wrote the learning curves to {path}")


def _read_settings(directory: Path) -> dict[str, Any]:
    import yaml

    from ...config_loader import flatten_settings

    try:
        return flatten_settings(yaml.safe_load((directory / "config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise UserError(f"Cannot read the config.yaml of the run in '{directory}': {error}") from error
