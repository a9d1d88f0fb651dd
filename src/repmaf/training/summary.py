"""The description of the model, the data and the recipe that `train` logs at the start."""

from repmaf.fusion.fusing import count_parameters
from repmaf.training.datasets import Dataset
from repmaf.training.trainer import Trainer


def format_run_summary(trainer: Trainer) -> list[str]:
    """Return the lines that describe the run of `trainer` before its next step."""
    state = trainer.state
    model = trainer.train_step.model
    preprocessing = trainer.dataset.preprocessing
    height, width = preprocessing.size
    details = [model.name, f"{count_parameters(model):,} parameters", *model.describe_structure()]
    lines = [f"Model: {', '.join(details)}."]
    if state.recipe.selects_model:
        lines.append(
            "The model was selected for the dataset, the device and the time limit. "
            "--model, --widths or --depths overrides the selection."
        )
    lines += [
        f"Input: {height}x{width} (height x width), {preprocessing.resize_description}.",
        _format_dataset(trainer.dataset),
        _format_recipe(trainer),
    ]
    if state.done == 1:
        lines.append("This run has finished. To continue it, increase --epochs or --minutes.")
    elif state.step:
        lines.append(f"Resuming from step {state.step:,}.")
    return lines


def _format_dataset(dataset: Dataset) -> str:
    details = [f"{len(dataset.train):,} images in {len(dataset.labels)} classes"]
    if dataset.val:
        origin = " held out" if dataset.held_out else ""
        details.append(f"and {len(dataset.val):,}{origin} for validation")
    if dataset.train.is_streamed:
        details.append("streamed")
    return f"Data: {', '.join(details)}."


def _format_recipe(trainer: Trainer) -> str:
    recipe, context = trainer.state.recipe, trainer.context
    time_limit = f" or {recipe.minutes:g} minutes" if recipe.minutes else ""
    dtype_name = str(trainer.train_step.dtype).removeprefix("torch.")
    processes = f" in {context.world_size} processes" if context.world_size > 1 else ""
    return (
        f"Recipe: {recipe.base}, {trainer.schedule.epoch_count} epochs{time_limit}, batch "
        f"{trainer.data_loader.batch_size}, {dtype_name} on {context.device}{processes}."
    )
