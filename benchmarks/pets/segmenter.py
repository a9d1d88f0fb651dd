"""The pets segmenter: an encoder-decoder that separates a pet from the background."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def build_conv(inputs: int, outputs: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class EncoderStage(nn.Module):
    """A convolution of stride 2, and a residual convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.downsample = build_conv(inputs, outputs, stride=2)
        self.residual = build_conv(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.downsample(x)
        return x + self.residual(x)


class DecoderStage(nn.Module):
    """Upsamples a feature map to the size of the skip connection, and merges the two."""

    def __init__(self, inputs: int, skip_channels: int, outputs: int) -> None:
        super().__init__()
        self.reduce = build_conv(inputs, outputs, kernel_size=1)
        self.merge = build_conv(outputs + skip_channels, outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = functional.interpolate(self.reduce(x), size=skip.shape[2:], mode="bilinear")
        return self.merge(torch.cat([x, skip], 1))


class Segmenter(nn.Module):
    """Maps images [batch, 3, H, W] to logits [batch, class_count, H, W]."""

    def __init__(self, class_count: int = 2, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            build_conv(3, width, stride=2), build_conv(width, 3 * width // 2, stride=2)
        )
        self.encoder8 = EncoderStage(3 * width // 2, 3 * width)
        self.encoder16 = EncoderStage(3 * width, 4 * width)
        self.encoder32 = EncoderStage(4 * width, 8 * width)
        self.decoder16 = DecoderStage(8 * width, 4 * width, 4 * width)
        self.decoder8 = DecoderStage(4 * width, 3 * width, 2 * width)
        self.decoder4 = DecoderStage(2 * width, 3 * width // 2, width)
        self.head = nn.ConvTranspose2d(width, class_count, kernel_size=2, stride=2)

    def forward(self, images: Tensor) -> Tensor:
        features4 = self.stem(images)
        features8 = self.encoder8(features4)
        features16 = self.encoder16(features8)
        x = self.decoder16(self.encoder32(features16), features16)
        x = self.decoder4(self.decoder8(x, features8), features4)
        return functional.interpolate(self.head(x), size=images.shape[2:], mode="bilinear")
