"""The smallest model of each timm and torchvision family in the sweep, with seeded weights."""

from dataclasses import dataclass, field
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

_CALIBRATION_SAMPLE_COUNT = 16


@dataclass(frozen=True)
class Family:
    """A model's name, the side of its input, and its factory's keyword arguments."""

    name: str
    side: int = 64
    arguments: dict[str, Any] = field(default_factory=dict)
    is_torchvision: bool = False


def _define_fixed_size_family(name: str, side: int) -> Family:
    return Family(name, side, {"img_size": side})


def _define_torchvision_family(name: str, side: int = 64, **arguments: Any) -> Family:
    return Family(name, side, arguments, is_torchvision=True)


FAMILIES = (
    # Mobile CNNs.
    Family("mobilenetv2_035"),
    Family("mobilenetv3_small_050"),
    Family("mobilenetv4_conv_small_035"),
    Family("tf_efficientnet_lite0"),
    Family("mixnet_s"),
    Family("lcnet_035"),
    Family("ghostnetv2_100"),
    Family("rexnet_100"),
    Family("starnet_s050"),
    Family("fasternet_t0"),
    _define_torchvision_family("mnasnet0_5"),
    _define_torchvision_family("shufflenet_v2_x0_5"),
    _define_torchvision_family("squeezenet1_1"),
    # Re-parameterized networks.
    Family("repvgg_a0"),
    Family("mobileone_s0"),
    Family("repvit_m0_9"),
    Family("fastvit_t8"),
    Family("repghostnet_050"),
    # Other CNNs.
    Family("regnety_002"),
    Family("hgnetv2_b0"),
    Family("dla46x_c"),
    Family("resnetblur18"),
    Family("resnest14d"),
    Family("convnext_zepto_rms"),
    Family("convnextv2_atto"),
    _define_torchvision_family("googlenet", aux_logits=False, init_weights=False),
    # Transformers and hybrids. The larger inputs give the windowed models several windows.
    _define_fixed_size_family("deit_tiny_patch16_224", 64),
    Family("mobilevit_xxs", 128),
    Family("mobilevitv2_050", 128),
    _define_fixed_size_family("efficientformerv2_s0", 96),
    Family("efficientvit_b0"),
    Family("efficientvit_m0", 224),
    _define_fixed_size_family("levit_128s", 112),
    Family("edgenext_xx_small"),
    Family("tiny_vit_5m_224", 112),
    _define_fixed_size_family("swin_tiny_patch4_window7_224", 56),
    Family("xcit_nano_12_p16_224"),
    Family("poolformer_s12"),
    Family("swiftformer_xs"),
    Family("pvt_v2_b0"),
    # Segmenters.
    _define_torchvision_family("lraspp_mobilenet_v3_large", 65, weights_backbone=None),
    _define_torchvision_family("deeplabv3_mobilenet_v3_large", 65, weights_backbone=None),
)


def generate_images(count: int, side: int, seed: int) -> Tensor:
    """Return normalized images that are sums of noise at several resolutions."""
    generator = torch.Generator().manual_seed(seed)
    octaves = (torch.randn(count, 3, size, size, generator=generator) for size in (1, 3, 8, side))
    return sum(functional.interpolate(x, side, mode="bilinear") for x in octaves) / 2


def build_family_model(family: Family) -> nn.Module:
    """Return the model of `family` in eval mode, with seeded weights."""
    torch.manual_seed(0)
    create_model = torchvision.models.get_model if family.is_torchvision else timm.create_model
    return initialize_weights(create_model(family.name, **family.arguments), family.side)


@torch.no_grad()
def initialize_weights(model: nn.Module, side: int) -> nn.Module:
    """Initialize `model` in place, so that every layer affects its output.

    A default initialization has zero biases, layer scales near zero and uniform attention, which
    hide conversion faults. Here no parameter is constant, each convolution and linear layer has
    an output of unit variance, and each BN has the statistics of its input.
    """
    for name, values in model.named_parameters():
        if values.min() < values.max():
            continue
        if "bias" in name.rpartition(".")[2]:
            values.normal_(0.1, 0.2)
        else:
            values.uniform_(0.3, 0.9)
    hooks = []
    for module in model.eval().modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
            hooks.append(module.register_forward_hook(_normalize_output))
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            module.train()
    model(generate_images(_CALIBRATION_SAMPLE_COUNT, side, seed=0))
    for hook in hooks:
        hook.remove()
    return model.eval()


def _normalize_output(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
    deviation = output.std()
    for values in layer.parameters(recurse=False):
        values /= deviation
    return output / deviation
