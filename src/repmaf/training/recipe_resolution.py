"""Merging of a recipe with the options, an initial checkpoint and a resumed run's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repmaf.checkpoints.format import Checkpoint
from repmaf.errors import InputError
from repmaf.models.external_spec import TIMM_PREFIX, ExternalModelSpec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.train import TrainOptions
from repmaf.training.recipe import BUILT_IN_RECIPES, Recipe, load_recipe
from repmaf.training.run_directory import SavedRun
from repmaf.utils.records import drop_none
from repmaf.utils.user_code import import_factory

_FINE_TUNING_LR_MULTIPLIER = 0.25
_KEYS_MUTABLE_ON_RESUME = "epochs", "minutes", "learning_rate", "compile", "mixed_precision"


@dataclass(frozen=True)
class RecipeRequest:
    """The recipe that the options of `train` request, before any checkpoint is read."""

    base: Recipe | None  # The `recipe` option.
    overrides: dict[str, Any]  # The other options that are set and are recipe keys.
    recipe: Recipe  # `base`, or the default recipe, with `overrides`.
    checkpoint_options: CheckpointOptions  # For loading `init` or building an external model.

    @property
    def factory(self) -> str | None:
        """The timm model or the user's factory. None for a built-in network."""
        return self.checkpoint_options.model


def parse_recipe_request(options: TrainOptions) -> RecipeRequest:
    """Load the recipe of `options`, apply the overrides, and import any factory they name."""
    factory = options.model if options.model and ":" in options.model else None
    overrides: dict[str, Any] = {
        "model": ExternalModelSpec.from_options(factory, {}).name if factory else options.model,
        "widths": options.widths,
        "depths": options.depths,
        "input_size": options.input_size,
        "resize": options.resize,
        "epochs": options.epochs,
        "minutes": options.minutes,
        "batch": options.batch,
        "learning_rate": options.learning_rate,
        "flip": options.flip,
        "seed": options.seed,
    }
    base = options.recipe
    if base is not None and not isinstance(base, Recipe):
        base = load_recipe(base)
    recipe = base or Recipe()
    if options.model_args:
        overrides["model_args"] = {**(recipe.model_args or {}), **options.model_args}
    recipe = recipe.apply_overrides(overrides)
    checkpoint_options = CheckpointOptions(
        model=_resolve_factory(factory, recipe),
        model_args=recipe.model_args,
        input_size=recipe.input_size,
        arch=options.arch,
        weights=options.weights,
        task="classify",
    )
    return RecipeRequest(base, drop_none(overrides), recipe, checkpoint_options)


def resolve_fine_tuning_recipe(
    request: RecipeRequest, checkpoint: Checkpoint, is_pretrained: bool
) -> Recipe:
    """Return `request.recipe` with the model and the default input settings of `checkpoint`.

    The default learning rate is lower if `is_pretrained`. Raise InputError if `request` specifies
    another model.
    """
    recipe = request.recipe
    default_recipe = BUILT_IN_RECIPES[recipe.base]
    settings = _get_checkpoint_settings(checkpoint)

    def is_explicit_key(key: str) -> bool:
        return key in request.overrides or getattr(recipe, key) != getattr(default_recipe, key)

    for key in ("model", "widths", "depths"):
        if is_explicit_key(key) and getattr(recipe, key) != settings[key]:
            raise InputError(
                f"The initial checkpoint has {key} = {settings[key]}, not {getattr(recipe, key)}. "
                f"Remove {key} from the options and the recipe."
            )
    if is_pretrained:
        settings["learning_rate"] = recipe.learning_rate * _FINE_TUNING_LR_MULTIPLIER
    defaults = {key: value for key, value in settings.items() if not is_explicit_key(key)}
    return recipe.apply_overrides(defaults, "--init")


def resolve_resumed_recipe(
    request: RecipeRequest, requested: Recipe, saved_run: SavedRun, run_directory: Path
) -> Recipe:
    """Return the recipe of `saved_run`, with the changes that are allowed during a run.

    `requested` is the recipe that a new run would use. Raise InputError if `request` changes any
    other key.
    """
    stored = saved_run.state.recipe
    changed_keys = set(request.overrides)
    if request.base is None:
        requested = stored.apply_overrides(request.overrides)
    else:
        previous_base = dict(saved_run.state.written)
        changed_keys.update(key for key, value in request.base if value != previous_base[key])
    settings = _get_checkpoint_settings(saved_run.checkpoint)
    for key, value in requested:
        stored_value = getattr(stored, key)
        effective_value = settings.get(key, stored_value)
        is_unchanged = value in (None, stored_value, effective_value)
        if not is_unchanged and key not in _KEYS_MUTABLE_ON_RESUME:
            raise InputError(
                f"{run_directory} was trained with {key} = {effective_value}, not {value}. "
                "Resume with the same value, or choose another --out."
            )
    return stored.apply_overrides(
        {key: getattr(requested, key) for key in _KEYS_MUTABLE_ON_RESUME if key in changed_keys}
    )


def _resolve_factory(factory: str | None, recipe: Recipe) -> str | None:
    """Return the external model to build. A recipe may name a timm model, but no user code."""
    if factory and not factory.startswith(TIMM_PREFIX):
        with import_factory(factory):
            pass  # Every process needs the factory's classes to unpickle the main process's model.
    elif recipe.has_external_model and not str(recipe.model).startswith(TIMM_PREFIX):
        raise InputError(
            f"The recipe has model = {recipe.model}, but repmaf imports code only from "
            f"--model. Add --model {recipe.model}."
        )
    return factory or (recipe.model if recipe.has_external_model else None)


def _get_checkpoint_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the values of the recipe keys that `checkpoint` determines."""
    preprocessing = checkpoint.preprocessing
    return {
        "model": checkpoint.model.name,
        "widths": checkpoint.model.stage_widths or None,
        "depths": checkpoint.model.stage_depths or None,
        "input_size": preprocessing.size,
        # timm's center crop is for its own test images. Training uses the whole image.
        "resize": "stretch" if preprocessing.crop_share else preprocessing.resize,
    }
