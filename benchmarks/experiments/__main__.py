"""Runs named comparisons over seeds, and prints a table for each. Run it again to continue after an interruption."""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from detr2proj.errors import TrainingInterrupted, UserError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experiments", description=__doc__)
    add_argument = parser.add_argument
    add_argument("names", nargs="+", metavar="COMPARISON")
    add_argument(
        "--plan", type=Path, default=Path(__file__).with_name("comparisons.yaml"), help="the YAML file of comparisons"
    )
    add_argument("--train-data", metavar="PATH", help="the training split only; by default, generated shapes")
    add_argument("--val-data", metavar="PATH", help="never used by comparisons that tune hyperparameters")
    add_argument("--seeds", type=int, metavar="N", help="overrides the seed count of each comparison")
    add_argument("--jobs", type=int, default=1, metavar="N", help="concurrent runs, which share the CPU cores equally")
    add_argument("--num-gpus", type=int, default=1, metavar="N", help="GPUs per run")
    add_argument("--output", type=Path, default=Path("output/experiments"))
    add_argument("--opts", nargs="+", default=[], metavar="KEY VALUE", help="config overrides for every run")
    args = parser.parse_args()
    if bool(args.train_data) != bool(args.val_data):
        parser.error("pass both --train-data and --val-data, or neither")
    if args.jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // args.jobs)))

    from .plan import DataSplits, generate_data, read_comparison
    from .summary import draw_curves, format_table
    from .trial import run_trial

    data = DataSplits(args.train_data, args.val_data) if args.train_data else generate_data(args.output / "shapes")
    comparisons = {
        name: read_comparison(args.plan, name, data, args.seeds, args.output, args.opts) for name in args.names
    }
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        configs = {cfg.OUTPUT_DIR: cfg for rows in comparisons.values() for runs in rows.values() for cfg in runs}
        print(f"{len(configs)} runs, each with its log under {args.output / 'runs'}", flush=True)
        futures = {directory: pool.submit(run_trial, cfg, args.num_gpus) for directory, cfg in configs.items()}
        try:
            for name, rows in comparisons.items():
                outcomes = {label: [futures[cfg.OUTPUT_DIR].result() for cfg in runs] for label, runs in rows.items()}
                # Excludes rows with a failed run, since a mean over only the successful seeds is biased.
                results = {label: [*filter(None, runs)] for label, runs in outcomes.items() if all(runs)}
                title, failed = f"{name}_{data.name}", ", ".join(label for label in rows if label not in results)
                text = format_table(results) + (f"\nExcluded, because a run failed: {failed}\n" if failed else "")
                (args.output / f"{title}.md").write_text(text)
                draw_curves(results, title).savefig(args.output / f"{title}.png")
                print(f"\n{title}\n\n{text}", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
    sys.exit(not all(future.result() for future in futures.values()))


if __name__ == "__main__":
    try:
        main()
    except (UserError, TrainingInterrupted) as error:
        sys.exit(f"Error: {error}")
