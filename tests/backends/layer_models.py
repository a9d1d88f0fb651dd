"""The types of the layer cases, and the model that runs many of them in one export."""

import re
from dataclasses import dataclass

import torch
from sections.outcomes import check_export, compute_expected_outputs
from torch import nn

from repmaf.backends.registry import BACKENDS

CHANNELS, HEIGHT, WIDTH = 8, 12, 18  # The shape of each layer's input.
TOLERANCE = 2e-5


@dataclass(frozen=True, eq=False)
class LayerCase:
    """A row of docs/layers.md: a layer, and the formats that must reject it."""

    title: str
    layer: nn.Module
    rejected_by: tuple[str, ...] = ()

    @property
    def name(self):
        return "_".join(re.findall("[a-z0-9]+", self.title.lower()))


class Lambda(nn.Module):
    """A module that calls `function` with its input and then `layers`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.parts)


class ParallelLayers(nn.Module):
    """A model that applies the layer of each case to one feature map, and returns every result."""

    def __init__(self, cases, input_channels=3):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.stem = nn.Conv2d(input_channels, CHANNELS, 3, padding=1)
        for values in self.stem.parameters():  # The features exceed the knees of the activations.
            values.data.normal_(0, 1.5 / input_channels, generator=generator)
        # The prefix avoids the names of ModuleDict's own methods.
        self.layers = nn.ModuleDict({f"case_{case.name}": case.layer for case in cases})
        self.eval()

    def forward(self, x):
        features = nn.functional.leaky_relu(self.stem(x), 0.8)  # It stops fusion with the stem.
        return {name: layer(features) for name, layer in self.layers.items()}


def generate_batch(seed, channels=3):
    return torch.randn(2, channels, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(seed))


def check_layers(cases, format, directory, source=None, input_channels=3):
    """Return the outcome of exporting `cases` in one model, or from their ONNX file `source`."""
    model = ParallelLayers(cases, input_channels)
    batch = generate_batch(1, input_channels)
    expected = compute_expected_outputs(model, batch)
    options = {} if source else {"example": generate_batch(0, input_channels)}
    path = directory / f"layers{BACKENDS[format].suffixes[0]}"
    return check_export(source or model, path, format, batch, expected, TOLERANCE, **options)


def bisect_failure(cases, outcome, format, directory):
    """Return the smallest failing subsets of `cases`, whose model failed with `outcome`."""
    failures = {}
    for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]) if len(cases) > 1 else ():
        half_outcome = check_layers(half, format, directory)
        if not half_outcome.succeeded:
            failures |= bisect_failure(half, half_outcome, format, directory)
    return failures or {", ".join(case.name for case in cases): outcome}
