import json
import os
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from tests.support.runs import run_predict_command


def write_video(path, milliseconds, size=(73, 97), rotation=0):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1" if path.suffix == ".mkv" else "png", 25)
        codec = stream.codec_context
        (codec.height, codec.width), codec.time_base = size, Fraction(1, 1000)
        codec.pix_fmt = "bgr0" if path.suffix == ".mkv" else "rgb24"
        if rotation:
            stream.set_display_rotation(rotation)
        for timestamp in milliseconds:
            pixels = np.random.default_rng(timestamp).integers(256, size=(*size, 3), dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize("milliseconds", [[0, 40, 80, 400, 960], [0, 15, 30, 45]])
def test_video_preserves_timestamps_and_size_with_non_utf8_filename(milliseconds, trained_run, tmp_path):
    write_video(tmp_path / "clip.mkv", milliseconds)
    source = (tmp_path / "clip.mkv").rename(tmp_path / os.fsdecode(b"caf\xe9 %d:.mkv"))
    run_predict_command(trained_run / "model_final.pth", tmp_path / "out", source)
    frames = json.loads((tmp_path / "out" / source.with_suffix(".json").name).read_text())["frames"]
    with av.open((tmp_path / "out" / source.with_suffix(".mp4").name).rename(tmp_path / "result.mp4")) as container:
        written_frames = [(round(1000 * frame.time), frame.height, frame.width) for frame in container.decode(video=0)]
    assert written_frames == [(timestamp, 74, 98) for timestamp in milliseconds]
    assert [round(1000 * frame["time"]) for frame in frames] == milliseconds


def test_open_video_applies_display_rotation(tmp_path):
    from detr2proj.visualization.video import open_video

    write_video(tmp_path / "phone.mov", [0, 40], rotation=90)
    with open_video(tmp_path / "phone.mov") as reader:
        (_, pixels), _ = reader
    assert np.array_equal(pixels, cv2.VideoCapture(str(tmp_path / "phone.mov")).read()[1][..., ::-1])
    assert pixels.shape == (97, 73, 3)


def test_truncated_video_is_reported(trained_run, tmp_path, capsys):
    write_video(path := tmp_path / "clip.mkv", range(0, 400, 40))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(SystemExit, match="1 of 1 files"):
        run_predict_command(trained_run / "model_final.pth", tmp_path / "out", path)
    assert "ends after" in capsys.readouterr().err and json.loads((tmp_path / "out/clip.json").read_text())["frames"]
