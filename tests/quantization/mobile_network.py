"""A small network with the layers of mobile models, and helpers for its INT8 exports."""

import numpy as np
import onnx
import torch
from torch import nn

import repmaf
from repmaf.data.images import load_images
from support import PREPROCESSING

INPUT_OPTIONS = {"input_size": (24, 20), "mean": PREPROCESSING.mean, "std": PREPROCESSING.std}


class MobileNetwork(nn.Module):
    """Hard-swish, SiLU, ReLU6, both SE gates, a skip connection, upsampling and a linear head."""

    def __init__(self, outlier=1.0):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Hardswish())
        self.depthwise = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.SiLU())
        self.hard_gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid()
        )
        self.project = nn.Sequential(nn.Conv2d(8, 8, 1, groups=2), nn.ReLU6())
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 6, 1), nn.PReLU(6))
        self.up = nn.Sequential(nn.ConvTranspose2d(6, 6, 3, 2, 1, output_padding=1), nn.ReLU())
        self.gate = nn.Sequential(nn.Linear(14, 14), nn.Sigmoid())
        self.tokens = nn.Sequential(nn.Linear(14, 16), nn.Tanh())
        self.head = nn.Linear(16, 3)
        with torch.no_grad():  # One channel is much larger, and the next layer ignores it.
            self.stem[0].bias[0] = outlier
            self.depthwise[0].weight[0] = 0

    def embed(self, x):
        x = self.depthwise(self.stem(x))
        x = x + self.project(x * self.hard_gate(x))
        x = torch.cat([x, self.up(self.down(x))], 1)
        x = x * self.gate(x.mean((2, 3)))[..., None, None]
        return self.tokens(x.flatten(2).transpose(1, 2)).mean(1)

    def forward(self, x):
        return self.head(self.embed(x))


def export_mobile_network(data, path, outlier=1.0, **options):
    """Fit the head of a `MobileNetwork` to the classes in `data`, and export it in FP32."""
    torch.manual_seed(0)
    model, paths = MobileNetwork(outlier).eval(), sorted(data.glob("train/*/*"))
    classes = sorted({x.parent.name for x in paths})
    preprocessing = PREPROCESSING.copy_with(size=INPUT_OPTIONS["input_size"])
    images = torch.from_numpy(preprocessing.normalize_pixels(load_images(paths, preprocessing)))
    targets = torch.tensor([classes.index(x.parent.name) for x in paths])
    with torch.no_grad():  # The nearest class mean.
        features = model.embed(images)
        means = torch.stack([features[targets == index].mean(0) for index in range(3)])
        centered = means - means.mean(0)
        model.head.weight.copy_(4 * centered / centered.square().sum(1).mean())
        model.head.bias.copy_(-(model.head.weight * (means + means.mean(0))).sum(1) / 2)
    labels = path.with_suffix(".txt")
    labels.write_text("\n".join(classes))
    return repmaf.export(model, path, labels=labels, **INPUT_OPTIONS, **options).path


def list_float_nodes(path):
    """Return the operators of an ONNX file that read or write a float that is not quantized."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = (*graph.value_info, *graph.input, *graph.output)
    floats = {x.name for x in values if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    floats -= {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    floats -= {x.name for x in graph.initializer}
    operators = []
    for node in graph.node:
        readers = {x.op_type for x in graph.node if set(x.input) & set(node.output) & floats}
        reads_float = floats & set(node.input) and node.op_type not in ("QuantizeLinear", "Relu")
        is_output = floats & set(node.output) & {x.name for x in graph.output}
        if reads_float or is_output or readers - {"QuantizeLinear", "Relu"}:
            operators.append(node.op_type)
    return operators


def find_weight_pair_sum(path):
    """Return the largest sum of the magnitudes of two int8 weights of one channel."""
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    rows = (
        np.abs(x.astype(int)).reshape(len(x), -1)
        for x in arrays
        if x.ndim == 4 and x.dtype == np.int8
    )
    return max(np.sort(x)[:, -2:].sum(1).max() for x in rows)
