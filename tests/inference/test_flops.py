import pytest

from detr2proj.cli import main
from detr2proj.inference.flops import count_flops
from tests.support.models import build_small_model


def test_flops_count_deformable_sampling(capsys):
    rows = {name: flops for name, _, flops in count_flops(build_small_model("ease_dino_r50"), 128, 192)}
    tokens, samples, channels = 16 * 24 + 8 * 12 + 4 * 6 + 2 * 3, 4 * 4, 64
    assert rows.pop("of these, deformable sampling") == 2 * 5 * (tokens + 3 * 12) * samples * channels
    assert rows.pop("total") == sum(rows.values())
    main(["flops", "--config-file", "detr_r50", "--size", "224", "224"])
    backbone = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("backbone"))
    assert float(backbone.split()[-1]) == pytest.approx(2 * 4.09, abs=0.01)  # torchvision's published count


def test_count_flops_includes_mask_of_each_detection():
    rows = {name: flops for name, _, flops in count_flops(build_small_model("detr_r50_panoptic"), 64, 64)}
    assert rows["mask_head"] > 12 * 2 * 9 * 16 * 16 * 8 * 4  # the last block alone, for 12 queries
