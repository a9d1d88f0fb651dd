"""Small networks, images and environments for the tests."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import repmaf
from repmaf.backends.artifacts import require_backend
from repmaf.backends.registry import BACKENDS
from repmaf.backends.runtimes import get_default_runtime, open_session
from repmaf.backends.session import SessionOptions
from repmaf.benchmarking.footprint import Footprint
from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.data.preprocessing import Preprocessing
from repmaf.models.network import build_seeded_network
from repmaf.models.spec import get_named_spec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.verification.checkpoint_reference import compute_parity_reference

ROOT = Path(__file__).parents[1]
WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; from repmaf.cli.app import main; main(sys.argv[1:])"
)
# One of each kind of block and unit that is not in the paper's tables.
OTHER_MODELS = ("dbb", "acnet", "reptree-dropout", "reptree-conv", "repmss", "strided:repmaf-v2-qa")
# Arguments that make timm's transformers small, with four blocks.
TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 4, "num_heads": 2}
TINY_SWIN = {
    "img_size": 32,
    "embed_dim": 8,
    "depths": (2, 1, 1),
    "num_heads": (2, 2, 2),
    "window_size": 4,
}
NO_FOOTPRINT = Footprint(load_seconds=0, peak_memory_bytes=0)
LABELS = ("blue", "green", "red")
PREPROCESSING = Preprocessing(size=(24, 20), mean=(0.4, 0.5, 0.6), std=(0.2, 0.25, 0.3))


def skip_test_unless_ci(reason):
    """Skip the test, or fail it in CI, which can install everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def mark_slow_cases(cases, *quick):
    """Return `cases`, with all but those in `quick` marked slow."""
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in cases]


def require_format(format):
    try:
        BACKENDS[format].exporter.require_tools()
    except repmaf.RuntimeUnavailableError as error:
        unsupported_platforms = {"coreml": "win32", "litert": "win32", "tensorrt": "darwin"}
        installable = sys.platform != unsupported_platforms.get(format)
        (skip_test_unless_ci if installable else pytest.skip)(str(error))


def run_peer_python(name, *arguments, cwd=None, **variables):
    """Run Python 3.10 with only the library versions of the peer environment `name`."""
    command = [get_environment_path("conda") / "bin/python", "-S", *map(str, arguments)]
    variables = os.environ | variables | {"PYTHONPATH": str(get_environment_path("peers") / name)}
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=variables)


def get_environment_path(name):
    """Return the directory of the environment `name`, which `.ci/environments` builds."""
    directory = os.environ.get("REPMAF_ENVIRONMENTS")
    if not directory:
        if sys.platform != "linux":
            pytest.skip("the other platforms' environments exist only on Linux")
        skip_test_unless_ci(
            "REPMAF_ENVIRONMENTS doesn't name a directory that .ci/environments built"
        )
    return Path(directory, name)


def run_artifact(path, batch):
    """Return the first output of the artifact at `path` for the single input `batch`."""
    with open_session(
        get_default_runtime(require_backend(path).name), path, SessionOptions(threads=1)
    ) as session:
        return next(iter(session.run({"input": batch}).values()))


def randomize_batch_norms(model, seed=0):
    """Randomize each BN in place: a new one is nearly an identity, and hides folding faults."""
    generator = torch.Generator().manual_seed(seed)
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            if module.track_running_stats:
                module.num_batches_tracked.fill_(100)
            for values in (module.weight, module.running_var):
                if values is not None:
                    values.data.uniform_(0.5, 1.5, generator=generator)
            for values in (module.bias, module.running_mean):
                if values is not None:
                    values.data.normal_(0, 0.2, generator=generator)
    return model.eval()


def build_tiny_network(name="repmaf-v2", classes=3, seed=0):
    """Build a small network. `strided:NAME` has the strides used for a large input."""
    spec = get_named_spec(name.removeprefix("strided:"), classes, widths=(8, 32), depths=(1, 2))
    if name.startswith("strided:"):
        spec = spec.copy_with(stem_stride=2, halved=(2,))
    network = randomize_batch_norms(build_seeded_network(spec, seed), seed)
    return fit_head_to_colors(network) if classes == len(LABELS) else network


@torch.no_grad()
def fit_head_to_colors(network):
    """Fit the head to `write_color_dataset`, so that the accuracy gate can measure a drop.

    The head keeps the magnitude of its weights and logits, and so its rounding errors.
    """
    pixels = generate_color_images(np.random.default_rng(0), [2, 1, 0], PREPROCESSING.size)
    *_, feature_maps, logits = network.trace_outputs(
        torch.from_numpy(PREPROCESSING.normalize_pixels(pixels))
    )
    features, head = feature_maps.mean((2, 3)), network.head.linear
    inverse = torch.linalg.pinv((features - features.mean(0)).double(), rtol=1e-4).T.float()
    head.weight.copy_(inverse * head.weight.norm() / inverse.norm())
    head.bias.copy_(logits.abs().max() - head.weight @ features.mean(0))
    return network


def build_tiny_checkpoint(seed=0, name="repmaf-v2"):
    return Checkpoint(build_tiny_network(name, seed=seed), PREPROCESSING, LABELS)


def build_reference(module, example):
    """Return a module's checkpoint, and the parity reference of its exports."""
    checkpoint = resolve_checkpoint(module, CheckpointOptions(), example)
    spec = checkpoint.model.get_input_spec(checkpoint.preprocessing)
    return checkpoint, compute_parity_reference("ort", checkpoint, spec, 1)


def load_weights(path):
    return repmaf.load_checkpoint(path).model.state_dict()


def assert_same_weights(path, other):
    torch.testing.assert_close(load_weights(path), load_weights(other), rtol=0, atol=0)


def generate_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def compute_logits(model, batch):
    with torch.no_grad():
        return model(torch.from_numpy(batch).to(next(model.parameters()).dtype)).numpy()


def generate_color_images(generator, channels, size):
    """Return noise images, each of which is brightest in its entry of `channels`."""
    pixels = generator.integers(0, 128, (len(channels), *size, 3), np.uint8)
    pixels[np.arange(len(channels)), ..., channels] += 127
    return pixels


def write_color_dataset(directory, each, size=(12, 12), seed=0):
    generator = np.random.default_rng(seed)
    for label, channel in zip(LABELS, (2, 1, 0), strict=True):
        (directory / label).mkdir(parents=True)
        for index in range(each):
            pixels = generate_color_images(generator, [channel], size)[0]
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
    return directory


def write_digit_dataset(directory):
    """Write 8x8 handwritten digits to train and test splits under `directory`."""
    from sklearn.datasets import load_digits  # The GPU tests don't require it.

    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = directory / ("train", "test")[index % 2] / str(label) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(path)
    return directory


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)
