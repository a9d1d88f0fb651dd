import statistics

import pytest
import tomllib

import repmaf
from repmaf.ensembles.spec import EnsembleSpec
from repmaf.training.recipe import load_recipe
from repmaf.training.run_directory import read_run
from support import ROOT, write_color_dataset

ENSEMBLE_TABLES = sorted((ROOT / "train").glob("ensemble*.toml"))
TABLES = sorted({*(ROOT / "train").glob("*.toml")} - {*ENSEMBLE_TABLES})
SMALL_RUN_OPTIONS = {"epochs": 3, "widths": (8, 16), "depths": (1, 1)}
SMALL_RUN_FLAGS = "--epochs", "3", "--widths", "8,16", "--depths", "1,1"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    write_color_dataset(root / "train", each=4, size=(16, 16))
    write_color_dataset(root / "test", each=9, size=(16, 16), seed=1)
    return root


def test_table_recipes_train_on_all_images_and_report_last_epoch(data, tmp_path):
    for table in TABLES:
        rows = repmaf.table(table, data, tmp_path, seeds=1, **SMALL_RUN_OPTIONS).rows
        assert all(row.top1 is not None for row in rows)
    recipes = list((ROOT / "train/recipes").glob("*.toml"))
    assert {path.stem for path in recipes} == {path.name for path in tmp_path.iterdir()}
    for path in recipes:
        recipe = load_recipe(path)
        state = read_run(tmp_path / path.stem / "seed0").state
        assert (recipe.epochs, recipe.batch, recipe.learning_rate) == (150, 64, 0.1)
        assert path.stem.startswith(recipe.model)
        assert (state.best.epoch, state.best.val_images) == (3, 0)
        assert state.best.images == 3 * (60 if recipe.super_augmentation else 12)


def test_ensemble_recipes_train_with_their_ensemble_spec(data, tmp_path):
    listed_recipes = {
        row["recipe"] for path in ENSEMBLE_TABLES for row in tomllib.loads(path.read_text())["rows"]
    }
    directory = ROOT / "train/recipes/ensemble"
    assert listed_recipes == {f"recipes/ensemble/{path.name}" for path in directory.iterdir()}
    model_args = {"pretrained": False, "embed_dim": 6, "num_heads": 1, "patch_size": 8}
    # The DeiT-S recipes differ from these only in the model and the schedule.
    for path in directory.glob("deit-ti-*"):
        recipe = load_recipe(path)
        run = repmaf.train(
            data,
            tmp_path / path.stem,
            recipe=path,
            model_args=model_args,
            input_size=(16, 16),
            epochs=1,
        )
        stored_spec = read_run(run.last.parent).checkpoint.model.get_stored_spec()
        actual = stored_spec["ensemble"] and EnsembleSpec.model_validate(stored_spec["ensemble"])
        expected = recipe.ensemble and recipe.ensemble.copy_with(scale_from=actual.scale_from)
        assert actual == expected
    for path in directory.glob("deit-s-*"):
        assert (
            load_recipe(path).ensemble
            == load_recipe(directory / path.name.replace("-s-", "-ti-")).ensemble
        )


def test_table_reports_diverged_row(data, tmp_path):
    (tmp_path / "divergent.toml").write_text('base = "paper"\nlearning_rate = 1e30')
    row = '{ name = "Divergent", recipe = "divergent.toml", paper_top1 = "diverged" }'
    (tmp_path / "table.toml").write_text(f'title = "A control"\nrows = [{row}]')
    (result,) = repmaf.table(
        tmp_path / "table.toml", data, tmp_path, seeds=1, **SMALL_RUN_OPTIONS
    ).rows
    assert (result.paper_top1, result.top1) == ("diverged", "diverged")
    reloaded = repmaf.table(
        tmp_path / "table.toml", data, tmp_path, seeds=2, run=False, **SMALL_RUN_OPTIONS
    )
    assert (reloaded.rows[0].top1, reloaded.rows[0].diverged) == ("diverged", 1)


def test_table_row_counts_match_paper():
    rows = {path.stem: len(tomllib.loads(path.read_text())["rows"]) for path in TABLES}
    assert [rows[f"table{number}"] for number in (1, 2, 3)] == [8, 6, 9]


def test_table_resumes_and_reports_median_and_missing_runs(cli, data, tmp_path):
    table = ROOT / "train/table1.toml"
    repmaf.table(table, data, tmp_path, seeds=1, rows=[3], **SMALL_RUN_OPTIONS)
    first_mtime = (tmp_path / "repvgg/seed0/last.pth").stat().st_mtime_ns
    row = repmaf.table(table, data, tmp_path, rows=[3], **SMALL_RUN_OPTIONS).rows[2]
    assert (tmp_path / "repvgg/seed0/last.pth").stat().st_mtime_ns == first_mtime
    assert (len(row.seeds), row.top1) == (3, statistics.median(row.seeds))
    stdout = cli(
        "table", table, "--data", data, "--out", tmp_path, "--no-run", *SMALL_RUN_FLAGS
    ).out
    lines = [" ".join(line.split()) for line in stdout.splitlines()]
    interval = f"{row.interval.low:.1f} to {row.interval.high:.1f}"
    assert f"RepVGG 93.26 {row.top1:.2f} {interval} 3 of 3" in lines
    assert "RepMAF-V2 94.36 not run 0 of 3" in lines
    assert "Not comparable" in stdout
    with pytest.raises(
        repmaf.InputError, match="trained with other values of widths, depths, epochs"
    ):
        repmaf.table(table, data, tmp_path)
    with pytest.raises(repmaf.InputError, match="no test directory"):
        repmaf.table(table, data / "train", tmp_path)
