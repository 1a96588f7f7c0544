"""Measures the time overhead of `detr2proj predict` over the forward pass, and its memory growth."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()

    import psutil
    from detectron2.modeling import build_model

    from detr2proj import DetrCheckpointer, cli, load_config
    from detr2proj.modeling import DetrDetector

    start_times, forward_seconds, rss_megabytes, compute_output = [], [], [], DetrDetector.compute_output

    def time_forward_pass(*arguments: Any) -> Any:
        start_times.append(time.perf_counter())
        result = compute_output(*arguments)
        forward_seconds.append(time.perf_counter() - start_times[-1])
        rss_megabytes.append(round(psutil.Process().memory_info().rss / 1e6))
        return result

    DetrDetector.compute_output = time_forward_pass  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as output_directory:
        # Run time is independent of the weights. 20 detections per image exceeds the typical object count.
        cfg = load_config("dino_r50", ["OUTPUT_DIR", output_directory, "TEST.DETECTIONS_PER_IMAGE", 20])
        checkpointer = DetrCheckpointer(build_model(cfg), cfg)
        checkpointer.load_initial_weights(cfg.MODEL.WEIGHTS)
        checkpointer.save("model")
        image_paths = [str(path) for path in sorted(args.directory.iterdir())[: args.count]]
        cli.main(
            [
                "predict",
                *image_paths,
                f"--weights={output_directory}/model.pth",
                f"--output={output_directory}",
                "--threshold=0",
            ]
        )
        total_seconds = time.perf_counter() - start_times[0]
    print(
        f"{total_seconds:.1f} s, of which the model took {sum(forward_seconds):.1f} s: "
        f"{total_seconds / sum(forward_seconds) - 1:.1%} longer."
    )
    print(f"Resident MB at every tenth image: {rss_megabytes[9::10]}")


if __name__ == "__main__":
    main()
