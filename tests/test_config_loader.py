import pytest
from detectron2.config import get_cfg

from detr2proj import add_detr_config, load_config
from detr2proj.config_loader import flatten_settings
from tests.support.models import CONFIG_NAMES, get_config_path


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_detectron2_loader_matches_load_config(name):
    cfg = get_cfg()
    add_detr_config(cfg)
    cfg.merge_from_file(str(get_config_path(name)))
    assert cfg == load_config(get_config_path(name))


def diff_configs(*names):
    first, second = (flatten_settings(load_config(get_config_path(name))) for name in names)
    return {key.removeprefix("MODEL.DETR."): value for key, value in second.items() if value != first[key]}


@pytest.mark.parametrize("name", ["dino_r50", "deformable_pp_r50", "h_detr_r50"])
def test_ease_config_differs_from_baseline_by_one_key(name):
    assert set(diff_configs(name, f"ease_{name}")) == {"DECODER.PLUGIN", "OUTPUT_DIR"}


@pytest.mark.parametrize(("baseline", "variant"), [("dino_tiny", "ease_dino_tiny"), ("dino_r50", "ease_dino_plus_r50")])
def test_ease_recipe_overrides_same_three_keys_at_both_sizes(baseline, variant):
    changes = {"DECODER.PLUGIN": "ease", "QUERIES.TOKEN_CONTENT": True, "LOSS.CLASS": 4}
    assert diff_configs(baseline, variant) == changes | {"OUTPUT_DIR": f"output/{variant}"}
