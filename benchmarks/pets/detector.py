"""The pets detector: an anchor-free detector of cat and dog heads, built from RepVGG blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDE = 16


def build_conv_norm(inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    )


def build_conv(inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    return build_conv_norm(inputs, outputs, kernel_size, stride).append(nn.ReLU(inplace=True))


class RepBlock(nn.Module):
    """The sum of a 3x3 branch, a 1x1 branch and, if the shapes match, an identity branch."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.dense = build_conv_norm(inputs, outputs, 3, stride)
        self.pointwise = build_conv_norm(inputs, outputs, 1, stride)
        self.identity = nn.BatchNorm2d(inputs) if inputs == outputs and stride == 1 else None

    def forward(self, x: Tensor) -> Tensor:
        total = self.dense(x) + self.pointwise(x)
        if self.identity is not None:
            total = total + self.identity(x)
        return functional.relu(total)


def compute_cell_centers(feature_map: Tensor) -> Tensor:
    """Return the x and y of each cell of `feature_map` in input pixels, as [1, 2, cells]."""
    rows, columns = (
        torch.arange(size, dtype=feature_map.dtype, device=feature_map.device)
        for size in feature_map.shape[2:]
    )
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return (torch.stack([x.flatten(), y.flatten()])[None] + 0.5) * STRIDE


class Detector(nn.Module):
    """Predicts one box for each 16x16 cell of images [batch, 3, H, W].

    In eval mode it returns [batch, 4 + class_count, cells]: each box's center and size in input
    pixels, and its class scores. In train mode it returns the corners [batch, 4, cells], the class
    logits [batch, class_count, cells] and the cell centers [1, 2, cells].
    """

    def __init__(self, class_count: int = 2, width: int = 16) -> None:
        super().__init__()
        self.backbone16 = nn.Sequential(
            build_conv(3, width, 3, stride=2),
            build_conv(width, 2 * width, 3, stride=2),
            RepBlock(2 * width, 3 * width, stride=2),
            RepBlock(3 * width, 3 * width),
            RepBlock(3 * width, 6 * width, stride=2),
            RepBlock(6 * width, 6 * width),
        )
        self.backbone32 = nn.Sequential(
            RepBlock(6 * width, 8 * width, stride=2), RepBlock(8 * width, 8 * width)
        )
        self.neck = nn.Sequential(
            build_conv(14 * width, 4 * width, 1), RepBlock(4 * width, 4 * width)
        )
        self.box_head = nn.Conv2d(4 * width, 4, 1)
        self.class_head = nn.Conv2d(4 * width, class_count, 1)
        nn.init.constant_(self.box_head.bias, 1.5)  # A typical head is 3 cells wide.
        nn.init.constant_(self.class_head.bias, -3)  # Most cells are background.

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        features = self.backbone16(images)
        context = functional.interpolate(self.backbone32(features), size=features.shape[2:])
        features = self.neck(torch.cat([features, context], 1))

        centers = compute_cell_centers(features)
        # The distances from a cell's center to the left, top, right and bottom of its box.
        distances = functional.relu(self.box_head(features)).flatten(2) * STRIDE
        top_left, bottom_right = centers - distances[:, :2], centers + distances[:, 2:]
        logits = self.class_head(features).flatten(2)
        if self.training:
            return torch.cat([top_left, bottom_right], 1), logits, centers
        box_centers, box_sizes = (top_left + bottom_right) / 2, bottom_right - top_left
        return torch.cat([box_centers, box_sizes, logits.sigmoid()], 1)
