"""The peak memory of an Anchor DETR training step on DC5 features, with RCDA and with dense attention."""

import argparse

import torch
from speed import DETR2PROJ_SIDE, Side, time_sides

RCDA_CONFIG = "anchor_detr_r50_dc5"
DENSE_CONFIG = f"{RCDA_CONFIG} MODEL.DETR.ENCODER.ATTENTION dense MODEL.DETR.DECODER.CROSS_ATTENTION dense"
SIDES = {
    "RCDA": Side(DETR2PROJ_SIDE, RCDA_CONFIG, "float32"),
    "Dense, with explicit weights": Side(f"explicit+{DETR2PROJ_SIDE}", DENSE_CONFIG, "float32"),
    "Dense, fused": Side(DETR2PROJ_SIDE, DENSE_CONFIG, "float32"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cpu", "cuda"])
    parser.add_argument("--shape", default="1x800x1333", metavar="BxHxW")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    print("| Attention | Peak memory | Time |\n|---|---|---|")
    for name, timing in zip(SIDES, next(time_sides(list(SIDES.values()), "train", [args.shape], args)), strict=True):
        print(f"| {name} | {timing.gigabytes:.1f} GB | {timing.seconds:.1f} s |")
