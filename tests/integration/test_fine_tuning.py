"""Fine-tuning with changed class lists and densely annotated images."""

import json

import cases
import pytest
import torch
from detectron2.modeling import build_model

from detr2proj import DetrCheckpointer, Predictor, load_config
from detr2proj.cli import train
from detr2proj.data.synthetic import write_shapes
from tests.support import exports
from tests.support.datasets import DENSE_OBJECTS
from tests.support.models import SMALL_MODEL_OPTS, build_official_opts, get_config_path
from tests.support.runs import build_train_arguments, read_final_weights

CLASS_WEIGHT_KEY = "transformer.decoder.heads.classes.0.weight"


@pytest.mark.parametrize("class_count", [2, 4, 5])
def test_train_infers_class_count_from_dataset(class_count, shapes_dataset, tmp_path):
    train(build_train_arguments(shapes_dataset, tmp_path, "MODEL.DETR.NUM_CLASSES", class_count, steps=1))
    assert len(read_final_weights(tmp_path)[CLASS_WEIGHT_KEY]) == 4


@pytest.mark.parametrize(
    ("case", "config"),
    [("dino_r50_4scale", "ease_dino_r50"), ("detr_r50", "detr_r50"), ("h_deformable_detr_r50", "h_detr_r50")],
)
def test_coco_weights_load_rows_of_matching_classes(case, config, tmp_path):
    torch.save({"model": cases.checkpoint(case, seed=0)}, checkpoint_path := tmp_path / "coco.pth")

    def load_coco_weights(*opts):
        cfg = load_config(get_config_path(config), ["MODEL.DEVICE", "cpu", *build_official_opts(case), *opts])
        model = build_model(cfg)
        initial_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        DetrCheckpointer(model, cfg).load_initial_weights(checkpoint_path)
        return initial_state, model.state_dict()

    _, coco_state = load_coco_weights()
    initial_state, loaded_state = load_coco_weights(
        "MODEL.DETR.NUM_CLASSES", 3, "MODEL.DETR.CLASS_NAMES", ["ant", "dog", "bee"]
    )
    checkpoint_path.unlink()
    for key, tensor in loaded_state.items():
        if tensor.shape == coco_state[key].shape:
            assert torch.equal(tensor, coco_state[key]) or ".plugin." in key
        elif "query_init" in key and config == "h_detr_r50":
            assert torch.equal(tensor[0], coco_state[key][0])  # objectness
        else:
            assert torch.equal(tensor[1], coco_state[key][18]) and torch.equal(
                tensor[[0, 2]], initial_state[key][[0, 2]]
            )
    assert config != "detr_r50" or torch.equal(
        loaded_state[CLASS_WEIGHT_KEY][3], coco_state[CLASS_WEIGHT_KEY][91]
    )  # "no object"


def test_changed_classes_allow_fine_tuning_and_reject_resume(trained_run, shapes_dataset, tmp_path):
    for split in ("train", "val"):
        contents = json.loads((shapes_dataset / f"{split}.json").read_text())
        contents["categories"][0]["name"] = "oval"
        contents["categories"].append(dict(id=0, name="moon"))
        (tmp_path / f"{split}.json").write_text(json.dumps(contents))
    (tmp_path / "images").symlink_to(shapes_dataset / "images")
    opts = ["MODEL.WEIGHTS", trained_run / "model_final.pth", "SOLVER.BASE_LR", 0]
    train(build_train_arguments(tmp_path, tmp_path / "run", *opts, steps=1))
    assert torch.equal(
        read_final_weights(tmp_path / "run")[CLASS_WEIGHT_KEY][2:],
        read_final_weights(trained_run)[CLASS_WEIGHT_KEY][1:],
    )
    assert "kept the rows of rectangle, triangle, star" in (tmp_path / "run/log.txt").read_text()
    state = torch.load(tmp_path / "run/model_final.pth")["trainer"]["_trainer"]["optimizer"]["state"]
    assert state[0]["step"] == 1
    with pytest.raises(SystemExit, match="NUM_CLASSES is 4"):
        train(build_train_arguments(shapes_dataset, tmp_path / "run", "--resume", *opts))


def test_query_count_and_detection_limit_scale_with_object_count(trained_run, tmp_path):
    exports.write_yolo(tmp_path / "data", "train", {"a.jpg": DENSE_OBJECTS, "b.jpg": DENSE_OBJECTS})
    flags = ["--config-file", "ease_dino_tiny", "--train-data", str(tmp_path / "data"), *SMALL_MODEL_OPTS[:-2]]
    flags += ["MODEL.RESNETS.NORM", "GN", "INPUT.MIN_SIZE_TRAIN", "(160,)", "OUTPUT_DIR", str(tmp_path)]
    train([*flags, "SOLVER.MAX_ITER", "1", "MODEL.WEIGHTS", str(trained_run / "model_final.pth")])
    predictor = Predictor(tmp_path / "model_final.pth")
    assert predictor.cfg.MODEL.DETR.QUERIES.NUM == 225
    assert len(predictor(tmp_path / "data/train/images/a.jpg", threshold=0)) == 300
    train([*flags, "--eval-only", "MODEL.WEIGHTS", str(tmp_path / "model_final.pth")])
    assert len(json.loads((tmp_path / "inference/coco_instances_results.json").read_text())) == 300
    assert "holding out 1 of its 2 images" in (tmp_path / "log.txt").read_text()


def test_tiny_config_converges_with_default_settings(tmp_path):
    write_shapes(tmp_path / "train.json", count=200, seed=0, size=(128, 128))
    write_shapes(tmp_path / "val.json", count=30, seed=1, size=(128, 128))
    opts = ["INPUT.MIN_SIZE_TRAIN", "(128,)", "INPUT.MIN_SIZE_TEST", "128", "SOLVER.MAX_ITER", "200", "SEED", "0"]
    train(
        ["--config-file", "ease_dino_tiny", "--train-data", str(tmp_path), *opts, "OUTPUT_DIR", str(tmp_path / "run")]
    )
    log = (tmp_path / "run/log.txt").read_text()
    assert float(log.split("copypaste: ")[-1].split(",")[1]) > 60  # AP50
    assert "the transformer and the heads start untrained" in log
