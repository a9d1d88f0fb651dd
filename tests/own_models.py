"""Examples of user-defined models, for `--model own_models.py:NAME`."""

import torch
from torch import nn
from torch.nn import functional


class Unit(nn.Module):
    def __init__(self, in_channels, out_channels, stride=1, groups=1):
        super().__init__()
        self.wide, self.point = (
            nn.Sequential(
                nn.Conv2d(
                    in_channels, out_channels, size, stride, size // 2, groups=groups, bias=False
                ),
                nn.BatchNorm2d(out_channels),
            )
            for size in (3, 1)
        )

    def forward(self, x):
        return torch.relu_(self.wide(x) + self.point(x))


class Classifier(nn.Module):
    def __init__(self, classes=3, width=8):
        super().__init__()
        self.stem = Unit(3, width, 2)
        self.grouped = Unit(width, width, groups=2)
        self.left = Unit(width, width)
        self.right = Unit(width, width, groups=width)
        self.ema = nn.Conv2d(2 * width, 2 * width, 1)  # Named like an EMA, but a regular layer.
        self.head = nn.Conv2d(2 * width, classes, 1)

    def forward(self, x):
        x = self.grouped(self.stem(x))
        x = torch.cat([self.left(x), functional.max_pool2d(self.right(x), 3, 1, 1)], 1)
        x = x * functional.hardsigmoid(self.ema(x.mean((2, 3), keepdim=True)))
        x = functional.gelu(x) + functional.hardswish(x)
        return self.head(functional.adaptive_avg_pool2d(x, 1)).view(x.shape[0], -1)


class Detector(nn.Module):
    """A model of an image and its depth map, with outputs of very different magnitudes."""

    def __init__(self):
        super().__init__()
        self.example_input_array = torch.randn(1, 3, 24, 20), torch.rand(1, 1, 24, 20)
        self.stem = Unit(4, 8, 2)
        self.body = Unit(8, 8)
        self.up = nn.ConvTranspose2d(8, 8, 3, 2, 1, 1)
        self.norm = nn.BatchNorm2d(8)
        self.mask = nn.Conv2d(16, 5, 1)
        self.boxes = nn.Conv2d(8, 6, 3, padding=1)
        self.layer_norm = nn.LayerNorm(6)
        self.slope = nn.PReLU(8)

    def forward(self, image, depth):
        x = self.body(self.stem(torch.cat([image, depth.sqrt()], 1)))
        upsampled = functional.interpolate(x, (24, 20), mode="bilinear")
        mask = self.mask(
            torch.cat([self.slope(self.up(self.norm(x))), functional.silu(upsampled)], 1)
        )
        pooled = functional.avg_pool2d(functional.pad(x, (1, 0, 1, 0), "reflect"), 2)
        rows = self.layer_norm(self.boxes(functional.leaky_relu(pooled - 0.1)).flatten(2).mT)
        boxes, scores = rows.split([4, 2], -1)
        return {"mask": mask, "boxes": 1000 * boxes[:, ::2], "scores": scores.softmax(-1)[..., 0]}


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:  # Data-dependent control flow.
            return x.mean((2, 3))
        return x.amax((2, 3))


class Unbatched(nn.Module):
    def forward(self, x):
        return x.flatten()[:5]


class Float32Convolution(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 3)

    def forward(self, x):
        return super().forward(x.float())


def raise_error():
    raise ValueError("no such depth")  # The line that raises.


def build_embedding():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
