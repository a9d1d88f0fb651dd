"""The `train` command: starting or resuming a run."""

from contextlib import ExitStack
from pathlib import Path

from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.data.preprocessing import Preprocessing
from repmaf.ensembles.conversion import convert_to_ensemble
from repmaf.errors import InputError, InterruptedRunError
from repmaf.models.adapter import ModelAdapter
from repmaf.models.external_spec import PRETRAINED_ARGUMENT, TIMM_PREFIX
from repmaf.models.network import build_meta_network
from repmaf.options.train import TrainOptions
from repmaf.progress import SILENT, Progress
from repmaf.training.data_loader import TrainDataLoader
from repmaf.training.datasets import Dataset, load_dataset
from repmaf.training.distributed import DistributedContext, init_distributed
from repmaf.training.initialization import build_fine_tuning_model, build_initial_network
from repmaf.training.recipe import Recipe
from repmaf.training.recipe_resolution import (
    RecipeRequest,
    parse_recipe_request,
    resolve_fine_tuning_recipe,
    resolve_resumed_recipe,
)
from repmaf.training.run_directory import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    SavedRun,
    find_resumable_run,
    lock_run_directory,
)
from repmaf.training.schedule import should_use_progressive_resizing
from repmaf.training.schema import TrainReport
from repmaf.training.state import RunState
from repmaf.training.summary import format_run_summary
from repmaf.training.trainer import Trainer
from repmaf.utils.allocator import configure_for_training


def run_train(options: TrainOptions) -> TrainReport:
    """Start or resume the run that `options` describe, and return its report."""
    run_directory = Path(options.out)
    _validate_options(options)
    request = parse_recipe_request(options)
    with init_distributed() as context, ExitStack() as stack:
        progress = options.progress if context.is_main_process else SILENT
        context.run_on_main_process(lambda: stack.enter_context(lock_run_directory(run_directory)))
        saved_run = context.run_on_main_process(
            lambda: find_resumable_run(run_directory, options.resume, request.factory)
        )
        if saved_run:
            trainer = _restore_trainer(options, request, saved_run, context, progress)
        else:
            trainer = _create_trainer(options, request, context, progress)
        for line in format_run_summary(trainer):
            progress.log(line)
        try:
            with configure_for_training():
                trainer.run_schedule(progress)
                trainer.finish_run(request.factory)
        except KeyboardInterrupt:
            raise InterruptedRunError(
                f"Interrupted. Pass --resume to continue from {run_directory / LAST_CHECKPOINT}."
            ) from None
    return _build_report(trainer, run_directory)


def _validate_options(options: TrainOptions) -> None:
    if options.input_size:
        Preprocessing.parse({"size": options.input_size}, "--input-size")
    if options.init is None and (options.arch or options.weights):
        raise InputError("--arch and --weights require --init, whose checkpoint they describe.")


def _create_trainer(
    options: TrainOptions, request: RecipeRequest, context: DistributedContext, progress: Progress
) -> Trainer:
    """Return the trainer of a new run, from scratch or from an initial checkpoint."""
    checkpoint, recipe = _load_initial_checkpoint(options, request, context)
    if options.resume:
        progress.log(f"{Path(options.out)} has no run to resume. Starting a new run.")
    if checkpoint is None:
        if recipe.ensemble:
            raise InputError(
                "The recipe's [ensemble] requires a ViT, DeiT or Swin. Add --model timm:NAME."
            )
        build_meta_network(recipe.build_model_spec())  # Fails before any image is decoded.
    dataset = _load_run_dataset(options, recipe, checkpoint, context, progress)
    model: ModelAdapter
    if checkpoint is None:
        model = build_initial_network(recipe, dataset, context)
    else:
        model = build_fine_tuning_model(checkpoint, dataset.labels, recipe.seed)
        for note in checkpoint.notes:
            progress.log(note)
    progressive_resizing = (
        recipe.progressive_resizing
        and checkpoint is None
        and context.device.type == "cpu"  # A GPU's step time barely depends on the image size.
        and should_use_progressive_resizing(TrainDataLoader(dataset.train, recipe, context))
    )
    state = RunState(
        recipe=recipe,
        asked=request.recipe,
        written=request.base or Recipe(),
        data=dataset.fingerprint,
        progressive_resizing=progressive_resizing,
    )
    return Trainer(model, dataset, state, Path(options.out), context)


def _restore_trainer(
    options: TrainOptions,
    request: RecipeRequest,
    saved_run: SavedRun,
    context: DistributedContext,
    progress: Progress,
) -> Trainer:
    """Return a trainer that continues `saved_run`. Raise InputError if the dataset differs."""
    run_directory = Path(options.out)
    last_path = run_directory / LAST_CHECKPOINT
    checkpoint, saved_state = saved_run
    requested = request.recipe
    if request.base is not None:
        _, requested = _load_initial_checkpoint(options, request, context)
    recipe = resolve_resumed_recipe(request, requested, saved_run, run_directory)
    dataset = _load_run_dataset(options, recipe, checkpoint, context, progress, checkpoint.labels)
    if saved_state.data != dataset.fingerprint:
        raise InputError(
            f"{run_directory} was trained on other images than those in {options.data}. Resume "
            f"with the original --data, or start a new run with --init {last_path}."
        )
    state = saved_state.copy_with(recipe=recipe, written=request.base or saved_state.written)
    trainer = Trainer(checkpoint.model, dataset, state, run_directory, context)
    trainer.restore_state(checkpoint.trainer)
    if (recipe.epochs, recipe.minutes) != (saved_state.recipe.epochs, saved_state.recipe.minutes):
        fraction = trainer.schedule.compute_fraction(state.step, state.seconds)
        if fraction == 1 and state.images:
            raise InputError(
                f"{run_directory} is at step {state.step:,} after {state.seconds / 60:.1f} "
                "minutes, which exceeds the new limit. Increase --epochs or --minutes."
            )
        trainer.state = trainer.state.copy_with(done=fraction, test=None, asked=None)
    if not saved_state.has_optimizer_state:
        progress.log(
            f"{last_path} has the optimizer state of a smaller network. Training continues "
            "from its weights, with the full network and a new optimizer state."
        )
    return trainer


def _load_initial_checkpoint(
    options: TrainOptions, request: RecipeRequest, context: DistributedContext
) -> tuple[Checkpoint | None, Recipe]:
    """Return the checkpoint of `options.init` or of an external model, if any, and its recipe."""
    recipe = request.recipe
    if not (options.init or request.factory):
        return None, recipe
    is_timm = (request.factory or "").startswith(TIMM_PREFIX)
    has_timm_weights = is_timm and (recipe.model_args or {}).get(PRETRAINED_ARGUMENT, True)
    is_pretrained = bool(options.init or has_timm_weights)

    def load_and_convert_checkpoint() -> Checkpoint:
        checkpoint = resolve_checkpoint(options.init, request.checkpoint_options)
        if recipe.ensemble is None:
            return checkpoint
        ensemble_fields = recipe.ensemble.model_dump(exclude_defaults=True)
        return convert_to_ensemble(checkpoint, ensemble_fields, not is_pretrained)

    checkpoint = context.run_on_main_process(load_and_convert_checkpoint)
    return checkpoint, resolve_fine_tuning_recipe(request, checkpoint, is_pretrained)


def _load_run_dataset(
    options: TrainOptions,
    recipe: Recipe,
    checkpoint: Checkpoint | None,
    context: DistributedContext,
    progress: Progress,
    known_labels: tuple[str, ...] = (),
) -> Dataset:
    """Load `options.data`, with the normalization and default input size of any `checkpoint`."""
    preprocessing = checkpoint.preprocessing if checkpoint else None
    if preprocessing and not recipe.input_size:
        recipe = recipe.apply_overrides({"input_size": preprocessing.size})
    return load_dataset(
        Path(options.data), recipe, preprocessing, options.stream, context, progress, known_labels
    )


def _build_report(trainer: Trainer, run_directory: Path) -> TrainReport:
    state = trainer.state
    return TrainReport(
        best=run_directory / BEST_CHECKPOINT,
        last=run_directory / LAST_CHECKPOINT,
        best_epoch=state.best.epoch,
        val_top1=state.best.val_top1,
        val_images=state.best.val_images,
        test_top1=state.test.top1 if state.test else None,
        test_images=state.test.images if state.test else 0,
        history=state.history,
        notes=trainer.dataset.notes,
    )
