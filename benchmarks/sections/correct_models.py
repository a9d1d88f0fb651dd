"""The false rejection rate: exports of correct models of many families, at default tolerances."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import timm
import torch
import torchvision
from torch import nn

import repmaf
from repmaf.backends.registry import BACKENDS
from repmaf.data.images import load_images
from repmaf.data.preprocessing import Preprocessing
from repmaf.types import Precision
from sections.inputs import Inputs, Rows

if TYPE_CHECKING:
    from repmaf.exporting.schema import ExportReport

PRETRAINED = (
    "resnet18.a1_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "efficientnet_b0.ra_in1k",
    "deit_tiny_patch16_224.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
)
FINE_TUNED = ("mobilenetv3_small_100.lamb_in1k", "mobilenetv2_100.ra_in1k", "resnet18.a1_in1k")
SEEDED_TIMM = (
    "repvgg_a0",
    "mobileone_s0",
    "regnetx_002",
    "regnety_002",
    "mobilenetv4_conv_small",
    "tf_efficientnet_lite0",
    "lcnet_050",
    "ghostnet_050",
    "convnext_atto",
    "resnet10t",
    "repvit_m0_9",
    "fastvit_t8",
    "mobilevit_xxs",
    "poolformer_s12",
)
SEEDED_TORCHVISION = (
    "squeezenet1_1",
    "shufflenet_v2_x0_5",
    "mnasnet0_5",
    "mobilenet_v3_large",
    "googlenet",
    "densenet121",
    "resnet50",
    "regnet_y_400mf",
    "lraspp_mobilenet_v3_large",
)
_SEEDED_SIDE = 128
_MEAN = timm.data.IMAGENET_DEFAULT_MEAN
_STD = timm.data.IMAGENET_DEFAULT_STD
_MOBILE_MODEL_COUNT = 12  # The first models are also exported to LiteRT and ncnn.

Exporter = Callable[[Path], "ExportReport"]


def iterate_models(inputs: Inputs) -> Iterator[tuple[str, Exporter]]:
    """Yield each model's description, and a function that exports it to an ONNX file."""
    for name in FINE_TUNED:
        yield f"`{name}`, fine-tuned at 64x64", partial(_export_fine_tuned_model, inputs, name)
    yield (
        "`resnet18.a1_in1k` at 1024x1024",
        partial(_export_pretrained_model, PRETRAINED[0], (1024,) * 2),
    )
    for name in PRETRAINED[:4]:
        yield f"`{name}`", partial(_export_pretrained_model, name, None)
    for name in SEEDED_TIMM:
        yield (
            f"`{name}`, seeded",
            partial(_export_seeded_model, inputs, partial(timm.create_model, name)),
        )
    for name in SEEDED_TORCHVISION:
        options = {"weights_backbone": None} if name.startswith("lraspp") else {}
        build = partial(torchvision.models.get_model, name, **options)
        yield f"torchvision's `{name}`, seeded", partial(_export_seeded_model, inputs, build)
    for name in PRETRAINED[4:]:
        yield f"`{name}`", partial(_export_pretrained_model, name, None)


def measure_correct_models(inputs: Inputs) -> Rows:
    """Yield each model's parity tolerances and errors."""
    yield "model", "FP32 tolerance", "ONNX", "LiteRT", "ncnn", "FP16 tolerance", "ONNX in FP16"
    for index, (description, export_onnx) in enumerate(iterate_models(inputs)):
        try:
            report = export_onnx(inputs.work_directory / f"correct{index}.onnx")
        except repmaf.RepmafError as error:
            yield description, "", f"**rejected**: {error}", "", "", "", ""
            continue
        mobile_errors = [
            _measure_conversion(report.path, format, "fp32")[1]
            if index < _MOBILE_MODEL_COUNT
            else ""
            for format in ("litert", "ncnn")
        ]
        fp32_cells = f"{report.parity.tolerance:.1e}", f"{report.parity.error:.1e}"
        yield (
            description,
            *fp32_cells,
            *mobile_errors,
            *_measure_conversion(report.path, "onnx", "fp16"),
        )


def _measure_conversion(source: Path, format: str, precision: Precision) -> tuple[str, str]:
    """Return the tolerance and the error of a conversion."""
    path = source.with_name(f"converted{BACKENDS[format].suffixes[0]}")
    try:
        parity = repmaf.export(source, path, format=format, precision=precision).parity
    except repmaf.ParityError as error:
        return f"{error.report.tolerance:.1e}", f"**rejected**: {error.report.error:.1e}"
    except repmaf.InputError as error:
        return "", f"**not converted**: {error}"
    return f"{parity.tolerance:.1e}", f"{parity.error:.1e}"


def _export_pretrained_model(name: str, size: tuple[int, int] | None, path: Path) -> "ExportReport":
    return repmaf.export(output=path, model=f"timm:{name}", input_size=size)


def _export_fine_tuned_model(inputs: Inputs, name: str, path: Path) -> "ExportReport":
    options = {"model": f"timm:{name}", "input_size": (64, 64), "epochs": 2}
    run = repmaf.train(inputs.create_subset(200), path.with_suffix(""), **options)
    return repmaf.export(run.best, path)


def _export_seeded_model(
    inputs: Inputs, build: Callable[[], nn.Module], path: Path
) -> "ExportReport":
    """Export a seeded model with BN statistics from real images, so activations don't vanish."""
    torch.manual_seed(0)
    model = build().train()
    size = _SEEDED_SIDE, _SEEDED_SIDE
    preprocessing = Preprocessing(size=size, mean=_MEAN, std=_STD)
    images = load_images(sorted(inputs.create_subset(4).glob("train/*/*")), preprocessing)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.from_numpy(preprocessing.normalize_pixels(images)))
    return repmaf.export(model, path, input_size=size, mean=_MEAN, std=_STD)


SECTIONS = {"correct_models": measure_correct_models}
