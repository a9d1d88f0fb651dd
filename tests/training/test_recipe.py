import pytest

import repmaf
from repmaf.training.recipe import BUILT_IN_RECIPES, load_recipe


def test_paper_recipe_has_polynomial_decay():
    rates = [BUILT_IN_RECIPES["paper"].compute_learning_rate(fraction) for fraction in (0, 0.5, 1)]
    assert rates == pytest.approx([0.1, 0.1 * 0.5**0.9, 0])


def test_load_recipe_accepts_utf8_bom_and_crlf(tmp_path):
    (tmp_path / "r.toml").write_bytes(b'\xef\xbb\xbfbase = "paper"\r\ninput_size = 48\r\n')
    assert load_recipe(tmp_path / "r.toml") == BUILT_IN_RECIPES["paper"].copy_with(
        input_size=(48, 48)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate = 0.1", "Did you mean learning_rate"),
        ("batch_size = 64", "Did you mean batch"),
        ("Epochs = 0\nbatch = 1", "Did you mean epochs"),
        ("[optimiser]\nx = 1", "Did you mean optimizer"),
        ("xyz = 1", "Keys: base, model"),
        ("learning_rate = 0,1", "not valid TOML.*line 1"),
        ("learning_rate = nan", "learning_rate"),
        ("ema_share = 0.999", "ema_share"),
        ('base = "slow"', "Choose from: fast, paper"),
        ("# Nothing", "has no TOML keys"),
    ],
)
def test_load_recipe_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(repmaf.InputError, match=message):
        load_recipe(tmp_path / "r.toml")


def test_load_recipe_suggests_closest_name():
    with pytest.raises(repmaf.InputError, match="Did you mean paper"):
        load_recipe("papr")
