"""Writes the detections of an image or a video as an annotated copy and as JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..data.images import count_pages, read_pages
from ..data.masks import encode_bitmap
from ..outputs import find_unused_paths
from .detections import draw_detections

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".mts")


@dataclass(frozen=True)
class ResultWriter:
    detect: Callable[[np.ndarray], dict[str, Any]]
    class_names: Sequence[str]
    apply_exif: bool
    bit_depth: int

    def write_results(self, source: Path, target: Path) -> None:
        (self._write_video if source.suffix.lower() in VIDEO_SUFFIXES else self._write_image)(source, target)

    def _annotate_frame(self, pixels: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        output = self.detect(pixels)
        instances, panoptic_seg = output["instances"], output.get("panoptic_seg")
        rows = zip(
            instances.pred_boxes.tensor.tolist(),
            instances.scores.tolist(),
            instances.pred_classes.tolist(),
            strict=True,
        )
        detections = [
            {"box": [round(x, 2) for x in box], "score": score, "class": self.class_names[index], "class_index": index}
            for box, score, index in rows
        ]
        if instances.has("pred_masks"):
            for detection, mask in zip(detections, instances.pred_masks.numpy(), strict=True):
                detection["mask"] = encode_bitmap(mask)
        record = {"width": pixels.shape[1], "height": pixels.shape[0], "detections": detections}
        if panoptic_seg is not None:
            record["segments"] = [
                {
                    "class": self.class_names[segment["category_id"]],
                    "class_index": segment["category_id"],
                    "is_thing": segment["isthing"],
                    "mask": encode_bitmap(panoptic_seg[0].numpy() == segment["id"]),
                }
                for segment in panoptic_seg[1]
            ]
        return draw_detections(pixels, instances, self.class_names, panoptic_seg), record

    def _write_image(self, source: Path, target: Path) -> None:
        page_count = count_pages(source)
        for page, pixels in enumerate(read_pages(source, self.apply_exif, self.bit_depth)):
            annotated_pixels, record = self._annotate_frame(pixels)
            if page_count > 1:
                record = {"page": page + 1} | record
            page_path = target.with_stem(f"{target.stem}-page{page + 1}") if page else target
            image_file, json_file = find_unused_paths(page_path, ".jpg", ".json")
            Image.fromarray(annotated_pixels).save(image_file, quality=90)
            json_file.write_text(json.dumps({"file": str(source)} | record, indent=1))

    def _write_video(self, source: Path, target: Path) -> None:
        from .video import create_video, open_video

        with open_video(source) as reader:
            video_file, json_file = find_unused_paths(target, ".mp4", ".json")
            with create_video(video_file, reader.frame_rate) as writer, json_file.open("w") as json_stream:
                json_stream.write(
                    f'{{"file": {json.dumps(str(source))}, "fps": {float(reader.frame_rate)}, "frames": ['
                )
                try:  # records are streamed, so memory use is independent of the video length
                    frames = tqdm(reader, total=reader.stream.frames or None, unit="frame", leave=False)
                    for index, (seconds, pixels) in enumerate(frames):
                        annotated_pixels, record = self._annotate_frame(pixels)
                        writer.write_frame(seconds, annotated_pixels)
                        json_stream.write(
                            "," * bool(index) + "\n" + json.dumps({"frame": index, "time": seconds} | record)
                        )
                finally:
                    json_stream.write("\n]}\n")
