import pytest
import torch

from detr2proj.cli import train
from detr2proj.cli.allocator import disable_heap_trimming
from detr2proj.data.multi_view.synthetic import write_scenes
from detr2proj.data.synthetic import write_shapes
from tests.support.checkpoints import save_untrained_model
from tests.support.runs import build_train_arguments

disable_heap_trimming()


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shapes_dataset(tmp_path_factory):
    """A directory with train.json (7 images), val.json (3 images) and images/."""
    directory = tmp_path_factory.mktemp("shapes")
    write_shapes(directory / "train.json", count=7, seed=0, size=(90, 120))
    write_shapes(directory / "val.json", count=3, seed=1, size=(90, 120))
    return directory


@pytest.fixture(scope="session")
def scenes_root(tmp_path_factory):
    """A nuScenes root with 10 training and 4 validation samples."""
    return write_scenes(tmp_path_factory.mktemp("scenes"), train_count=5, val_count=2)


@pytest.fixture(scope="session")
def trained_run(shapes_dataset, tmp_path_factory):
    """The output directory of a two-step run."""
    output_directory = tmp_path_factory.mktemp("trained")
    train(build_train_arguments(shapes_dataset, output_directory))
    return output_directory


@pytest.fixture(scope="module")
def untrained_checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    return save_untrained_model("ease_dino_r50", tmp_path_factory.mktemp("weights"))


@pytest.fixture
def checkpoint_path(tmp_path):
    """A temporary path for a checkpoint. The file is deleted after the test."""
    yield tmp_path / "weights.pth"
    (tmp_path / "weights.pth").unlink(missing_ok=True)
