"""Reads and writes video frames with PyAV, preserving their timestamps."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from ..errors import UserError

_TIME_BASE = Fraction(1, 90_000)
_MIN_DURATION_RATIO = 0.9  # some containers only estimate their duration


class VideoReader:
    """Iterates over (seconds from the start, RGB pixels as displayed). Raises `UserError` after a truncated video."""

    def __init__(self, path: Path, container: Any) -> None:
        if not container.streams.video:
            raise UserError(f"'{path}' has no video stream.")
        self.path, self.container, self.stream = path, container, container.streams.video[0]
        self.frame_rate: Fraction = self.stream.average_rate or self.stream.guessed_rate or Fraction(25)

    def __iter__(self) -> Iterator[tuple[float, np.ndarray]]:
        interval = float(1 / self.frame_rate)
        start, seconds, end = None, -interval, 0.0
        for frame in self.container.decode(self.stream):
            start = frame.time if start is None else start
            has_timestamp = frame.time is not None and frame.time - start > seconds
            seconds = frame.time - start if has_timestamp else seconds + interval
            end = seconds + max(frame.duration * self.stream.time_base, interval)
            yield float(seconds), np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        if not end:
            raise UserError(f"Cannot read the video '{self.path}': it has no frames.")
        if end < _MIN_DURATION_RATIO * (duration := self._get_duration()):
            raise UserError(
                f"The video '{self.path}' is truncated: it ends after {end:.1f} of {duration:.1f} s. "
                "The decoded frames were written."
            )

    def _get_duration(self) -> float:
        """Returns the duration in seconds. The container duration is used only if there is no other stream."""
        if self.container.format.name == "avi" and self.stream.frames:  # AVI duration depends on the file size
            return float(self.stream.frames * self.stream.time_base)
        if self.stream.duration:
            return float(self.stream.duration * self.stream.time_base)
        return (self.container.duration or 0) / av.time_base if len(self.container.streams) == 1 else 0


class VideoWriter:
    """Encodes H.264. An odd height or width is padded by one pixel, as yuv420p requires."""

    def __init__(self, container: Any, frame_rate: Fraction) -> None:
        self.container, self.frame_rate = container, frame_rate
        self.stream: Any = None

    def write_frame(self, seconds: float, pixels: np.ndarray) -> None:
        pixels = np.pad(pixels, [(0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
        if self.stream is None:
            self.stream = self.container.add_stream("libx264", self.frame_rate, options={"preset": "veryfast"})
            codec = self.stream.codec_context
            (codec.height, codec.width), codec.pix_fmt, codec.time_base = pixels.shape[:2], "yuv420p", _TIME_BASE
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
        frame.pts, frame.time_base = round(seconds / _TIME_BASE), _TIME_BASE
        self._encode_frame(frame)

    def flush(self) -> None:
        if self.stream is not None:
            self._encode_frame(None)

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = packet.duration or round(1 / self.frame_rate / packet.time_base)
            self.container.mux(packet)


@contextmanager
def open_video(path: Path) -> Iterator[VideoReader]:
    """Opens `path` in Python, so that FFmpeg neither interprets the file name as a URL nor decodes it."""
    try:
        with (
            open(path, "rb") as file,
            open(file.fileno(), "rb", closefd=False) as unnamed_file,
            av.open(unnamed_file) as container,
        ):
            yield VideoReader(path, container)
    except (av.FFmpegError, FileNotFoundError, PermissionError) as error:
        raise UserError(f"Cannot read the video '{path}': {error.strerror}") from error


@contextmanager
def create_video(path: Path, frame_rate: Fraction) -> Iterator[VideoWriter]:
    with (
        open(path, "xb") as file,
        open(file.fileno(), "wb", closefd=False) as unnamed_file,
        av.open(unnamed_file, "w", "mp4") as container,
    ):
        writer = VideoWriter(container, frame_rate)
        try:
            yield writer
        finally:
            writer.flush()
