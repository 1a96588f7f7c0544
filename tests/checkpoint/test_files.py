import argparse
import os
from collections import OrderedDict

import numpy as np
import pytest
import torch

from detr2proj import UserError
from detr2proj.checkpoint import files, read_weights


def test_legacy_format_preserves_values_views_and_metadata(checkpoint_path):
    base = torch.randn(4, 6)
    tensors = {"base": base, "view": base[1:, ::2].T, "half": base.half(), "count": torch.tensor(3)}
    tensors |= {"parameter": torch.nn.Parameter(base + 1), "empty": torch.empty(0), "mask": base > 0}
    extras = {"args": argparse.Namespace(lr=0.1), "score": np.float64(0.5), "curve": np.arange(3)}
    torch.save({"model": OrderedDict(tensors), **extras}, checkpoint_path, _use_new_zipfile_serialization=False)
    contents = files.read_file(checkpoint_path)
    torch.testing.assert_close(contents["model"], tensors, atol=0, rtol=0)
    assert (contents["args"].lr, contents["score"], contents["curve"].tolist()) == (0.1, 0.5, [0, 1, 2])
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-1])
    with pytest.raises(UserError, match="the file is truncated"):
        files.read_file(checkpoint_path)


@pytest.mark.parametrize("zip_format", [True, False])
def test_read_weights_rejects_unsafe_pickle(zip_format, tmp_path, checkpoint_path):
    class UnsafePayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"model": {}, "extra": UnsafePayload()}, checkpoint_path, _use_new_zipfile_serialization=zip_format)
    with pytest.raises(UserError, match="unsafe"):
        read_weights(str(checkpoint_path))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("byte_count", [0, 10, 5000])
def test_truncated_checkpoint_error_names_file(trained_run, checkpoint_path, byte_count):
    checkpoint_path.write_bytes((trained_run / "model_final.pth").read_bytes()[:byte_count])
    with pytest.raises(UserError, match="weights.pth"):
        read_weights(str(checkpoint_path))
