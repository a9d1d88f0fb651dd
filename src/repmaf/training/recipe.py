"""Training hyperparameters: the two built-in recipes, and TOML recipe files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import tomllib
from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from typing_extensions import Self

from repmaf.data.preprocessing import Side
from repmaf.ensembles.spec import EnsembleSpec
from repmaf.errors import InputError, require_choice
from repmaf.models.spec import ModelSpec, get_named_spec
from repmaf.types import MAX_BATCH, Resize, StrPath
from repmaf.utils.files import read_text
from repmaf.utils.records import Record, drop_none
from repmaf.utils.text import suggest_close_match

PAPER_MODEL = "repmaf-v2"
_MAX_FILE_BYTES = 2**20
Fraction = Annotated[float, Field(ge=0, lt=1)]
_INT_TO_SQUARE = BeforeValidator(lambda size: (size, size) if isinstance(size, int) else size)


class Recipe(Record):
    """Training hyperparameters, which default to the `fast` recipe. See docs/recipes.md."""

    model_config = ConfigDict(allow_inf_nan=False)

    base: Literal["fast", "paper"] = "fast"
    model: str | None = None
    model_args: dict[str, Any] | None = None
    ensemble: EnsembleSpec | None = None
    widths: tuple[int, ...] | None = None
    depths: tuple[int, ...] | None = None
    input_size: Annotated[tuple[Side, Side], _INT_TO_SQUARE] | None = None
    resize: Resize = "stretch"

    epochs: Annotated[int, Field(ge=1)] | None = None
    minutes: Annotated[float, Field(gt=0)] | None = None
    batch: Annotated[int, Field(ge=2, le=MAX_BATCH)] | None = None  # BatchNorm needs 2.
    optimizer: Literal["muon", "sgd", "adam"] = "muon"
    learning_rate: Annotated[float, Field(gt=0)] = 0.035
    momentum: Fraction = 0.8
    weight_decay: Annotated[float, Field(ge=0)] = 0
    warm_up: Fraction = 0.03
    decay_power: Annotated[float, Field(ge=0)] = 1
    ema_share: Annotated[float, Field(ge=0, le=0.5)] = 0.01

    label_smoothing: Fraction = 0.1
    dropout: Fraction = 0
    shift: Annotated[int, Field(ge=0, le=1024)] = 4
    reflect: bool = True
    erase: Fraction = 0.25
    flip: bool = True
    alternate_flips: bool = True
    super_augmentation: bool = False
    skip_easy: Fraction = 0.7

    validation: bool = True
    progressive_resizing: bool = True
    mixed_precision: bool = True
    compile: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @model_validator(mode="before")
    @classmethod
    def _rename_grow_key(cls, fields: Any) -> Any:
        """Migrate the `grow` key of a stored recipe, which also enabled progressive resizing."""
        if not isinstance(fields, dict) or "grow" not in fields:
            return fields
        fields = dict(fields)
        fields["progressive_resizing"] = fields.pop("grow")
        return fields

    @property
    def selects_model(self) -> bool:
        """Whether the trainer selects the network, because the recipe does not specify one."""
        return self.model is None and self.widths is None and self.depths is None

    @property
    def has_external_model(self) -> bool:
        """Whether `model` names a timm model or a user's factory."""
        return ":" in (self.model or "")

    def apply_overrides(self, overrides: Mapping[str, Any], subject: str = "options") -> Self:
        """Return a copy with the `overrides` that are not None.

        `subject` names the source of `overrides` in error messages.
        """
        return self.parse({**dict(self), **drop_none(overrides)}, subject)

    def build_model_spec(self) -> ModelSpec:
        """Return the spec of the built-in network that `model`, `widths` and `depths` specify."""
        name = PAPER_MODEL if self.model is None else self.model
        return get_named_spec(name, widths=self.widths, depths=self.depths)

    def compute_learning_rate(self, schedule_fraction: float) -> float:
        """Return the learning rate at `schedule_fraction`, with warm-up and polynomial decay."""
        warm_up_factor = 0.05 + schedule_fraction / self.warm_up if self.warm_up else 1
        decay_factor = (1 - schedule_fraction) ** self.decay_power
        return float(self.learning_rate * min(warm_up_factor, decay_factor))


BUILT_IN_RECIPES = {
    "fast": Recipe(),
    "paper": Recipe(
        base="paper",
        model=PAPER_MODEL,
        epochs=150,
        batch=64,
        optimizer="sgd",
        learning_rate=0.1,
        momentum=0.9,
        weight_decay=5e-4,
        warm_up=0,
        decay_power=0.9,
        ema_share=0,
        label_smoothing=0,
        dropout=0.5,
        reflect=False,
        erase=0,
        alternate_flips=False,
        skip_easy=0,
        progressive_resizing=False,
    ),
}


def load_recipe(name: StrPath) -> Recipe:
    """Return the built-in recipe `name`, or apply the TOML file `name` to its `base` recipe."""
    path = Path(name)
    if path.name == str(name) and not path.suffix and not path.is_file():
        if str(name) not in BUILT_IN_RECIPES:
            raise InputError(
                f"Unknown recipe {str(name)!r}.{suggest_close_match(str(name), BUILT_IN_RECIPES)} "
                "Choose fast, paper or a TOML file."
            )
        return BUILT_IN_RECIPES[str(name)]
    overrides = read_toml(path)
    base = str(overrides.get("base", "fast"))
    require_choice(f"base in {path}:", base, BUILT_IN_RECIPES)
    return Recipe.parse(dict(BUILT_IN_RECIPES[base]) | overrides, f"recipe {path}")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raise InputError if it is invalid or has no keys."""
    try:
        content = tomllib.loads(read_text(path, _MAX_FILE_BYTES, "a recipe"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if not content:
        raise InputError(f"{path} has no TOML keys. Check the path.")
    return content
