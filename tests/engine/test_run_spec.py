from detr2proj import load_config
from detr2proj.data.synthetic import write_shapes
from detr2proj.engine.run_spec import resolve_run


def test_resolve_run_scales_schedule_with_dataset_size(tmp_path):
    cfg = load_config("finetune_detr_r50", ["MODEL.WEIGHTS", "", "DATASETS.TEST", ()])

    def resolve_step_count(image_count):
        write_shapes(path := tmp_path / f"{image_count}.json", count=image_count, seed=0, size=(32, 32))
        cfg.DATASETS.TRAIN = (str(path),)
        return resolve_run(cfg, training=True).cfg.SOLVER.MAX_ITER

    assert [resolve_step_count(count) for count in (200, 400, 10)] == [800, 1600, cfg.SOLVER.MIN_ITER]
