"""Recipes and runs that were saved with the `grow` key. Never regenerate the files."""

import shutil
from pathlib import Path

import pytest

import repmaf
from repmaf.training.recipe import BUILT_IN_RECIPES, load_recipe
from repmaf.training.run_directory import read_run
from support import write_color_dataset

STORED_DIRECTORY = Path(__file__).parent
RECIPE = "widths = [4, 8]\ndepths = [1, 1]\nbatch = 4\nepochs = 8\ngrow = true\n"


@pytest.fixture
def data_directory(tmp_path):
    write_color_dataset(tmp_path / "data/train", each=8)
    write_color_dataset(tmp_path / "data/test", each=4, seed=1)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path / "data"


def copy_run(name, run_directory):
    run_directory.mkdir(parents=True)
    for target in ("last.pth", "best.pth"):
        shutil.copy(STORED_DIRECTORY / name, run_directory / target)
    return read_run(run_directory)


@pytest.mark.parametrize("base", ["fast", "paper"])
@pytest.mark.parametrize("value", [True, False])
def test_load_recipe_reads_grow_as_progressive_resizing(base, value, tmp_path):
    (tmp_path / "recipe.toml").write_text(f'base = "{base}"\ngrow = {str(value).lower()}')
    expected = BUILT_IN_RECIPES[base].copy_with(progressive_resizing=value)
    assert load_recipe(tmp_path / "recipe.toml") == expected


@pytest.mark.parametrize("pass_recipe", [False, True])
def test_run_interrupted_before_growth_resumes_with_full_network(
    cli, data_directory, tmp_path, pass_recipe
):
    checkpoint, before = copy_run("run-v1-growing.pth", tmp_path / "run")
    options = ["--recipe", tmp_path / "recipe.toml"] if pass_recipe else []
    outcome = cli(
        "train", "--data", data_directory, "--out", tmp_path / "run", "--resume", *options
    )
    assert outcome.code == 0
    assert "new optimizer state" in outcome.err
    assert f"from step {before.step}." in outcome.err
    resumed, after = read_run(tmp_path / "run")
    assert resumed.model.spec == checkpoint.model.spec
    assert after.history[: len(before.history)] == before.history
    assert (after.history[-1].epoch, after.has_optimizer_state) == (8, True)
    assert after.history[-1].val_top1 == 100


def test_table_accepts_finished_grown_run(data_directory, tmp_path):
    _, state = copy_run("run-v1-grown.pth", tmp_path / "runs/recipe/seed0")
    table = tmp_path / "table.toml"
    table.write_text('title = "Stored"\nrows = [{ name = "Grown", recipe = "recipe.toml" }]')
    (row,) = repmaf.table(table, data_directory, tmp_path / "runs", seeds=1).rows
    assert row.seeds == (state.test.top1,)


def test_finished_grown_run_can_be_extended(data_directory, tmp_path):
    copy_run("run-v1-grown.pth", tmp_path / "run")
    report = repmaf.train(data_directory, tmp_path / "run", resume=True, epochs=10)
    assert report.history[-1].epoch == 10
