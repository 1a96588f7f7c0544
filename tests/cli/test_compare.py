import json

import pytest
from matplotlib.figure import Figure

from detr2proj.cli import main


def write_run(directory, ap_values, learning_rate):
    """Writes metrics.json and config.yaml of a run with 20 steps per evaluation, at 3 s per step."""
    directory.mkdir()
    records = [
        {"iteration": 20 * number - 1, "total_loss": 10 / number, "time": 3.0, "bbox/AP": ap, "bbox/AP50": 2 * ap}
        for number, ap in enumerate(ap_values, 1)
    ]
    records[-1:] = [{key: records[-1][key] for key in ("iteration", "total_loss", "time")}]
    records.append({"iteration": 20 * len(ap_values), "bbox/AP": ap_values[-1], "bbox/AP50": 2 * ap_values[-1]})
    (directory / "metrics.json").write_text("".join(json.dumps(record) + "\n" for record in records))
    (directory / "config.yaml").write_text(f"OUTPUT_DIR: {directory}\nSEED: 1\nSOLVER: {{BASE_LR: {learning_rate}}}")


def test_compare_prints_table_and_plots_curves(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "_$a$", [10.0, 30.0, 25.0], 0.1)
    write_run(tmp_path / "007", [15.0, 20.0], 0.2)
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))
    main(["compare", "_$a$", "007"])
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines()]
    assert ["_$a$", "60", "3.0", "25.0", "50.0", "30.0"] in rows and [
        "007",
        "40",
        "2.0",
        "20.0",
        "40.0",
        "20.0",
    ] in rows
    assert ["SOLVER.BASE_LR", "0.1", "0.2"] in rows and "SEED" not in output and "OUTPUT_DIR" not in output
    loss_axes, ap_axes = figures[0].axes
    assert ap_axes.lines[0].get_xydata().tolist() == [[20, 10], [40, 30], [60, 25]]
    assert loss_axes.lines[1].get_xydata().tolist() == [[20, 10], [40, 5]]
    assert [(text.get_text(), text.get_parse_math()) for text in loss_axes.get_legend().texts] == [
        ("_$a$", False),
        ("007", False),
    ]


def test_compare_reads_training_run_and_rejects_non_run_directory(trained_run, tmp_path, capsys):
    main(["compare", str(trained_run), "--output", str(tmp_path)])
    assert [str(trained_run), "2"] in [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert (tmp_path / "learning_curves.png").stat().st_size > 0
    with pytest.raises(SystemExit, match="Cannot read the metrics.json of a training run"):
        main(["compare", str(trained_run), str(tmp_path)])
