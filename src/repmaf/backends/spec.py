"""Declarative descriptions of formats and runtimes. Importing them loads no library."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, cast

from repmaf.types import Evidence, InputKind, Precision

if TYPE_CHECKING:
    from repmaf.backends.protocols import ArtifactStore, Exporter, ModuleExporter, QuantizeFunction

# How a checkpoint is run. "stock" fuses only the branches, and "compiled" compiles that form.
ModelForm = Literal["training", "stock", "compiled", "fused", "tuned"]
MANIFEST_SUFFIX = ".json"  # The suffix of the manifest sidecar, for a format without metadata.


def import_object(qualified_name: str) -> Any:
    """Import and return the object that `package.module:name` refers to."""
    module_name, _, name = qualified_name.partition(":")
    return getattr(importlib.import_module(module_name), name)


@dataclass(frozen=True)
class StockQuantizer:
    """A runtime's own INT8 quantizer, which benchmarks use as the baseline."""

    title: str
    function: str  # As `package.module:name`.
    # The package to install. None if the runtime or exporter includes it.
    package: str | None = None

    @property
    def quantize_function(self) -> "QuantizeFunction":
        return cast("QuantizeFunction", import_object(self.function))


@dataclass(frozen=True)
class Int8Scheme:
    """The INT8 operators of a format, and the constraints of their kernels."""

    symmetric: bool = False  # Activations are signed with zero point 0, and biases are float.
    # If False, a layer quantizes its own input, and every other operator is a float one.
    has_integer_maps: bool = True
    # The ONNX operators with integer kernels, other than those that every such format has.
    operators: frozenset[str] = frozenset()
    has_float_products: bool = False  # An integer Gemm can have a float output.
    has_group_scales: bool = False  # The filters of a convolution's group share one weight scale.
    saturates_on_x86: bool = False  # Without VNNI, its kernels add two products in 16 bits.


@dataclass(frozen=True)
class CheckpointVariant:
    """One benchmark row of a runtime that runs checkpoints."""

    name: str
    form: ModelForm
    default_precision: Precision
    is_baseline: bool = False  # Timed only with --compare.


@dataclass(frozen=True)
class RuntimeSpec:
    """A library that runs artifacts or checkpoints."""

    name: str  # The value of --runtime.
    title: str  # The display name in benchmark rows.
    format: str | None  # The name of the backend whose files it opens. None for checkpoints.
    session_class: str  # As `package.module:name`.
    package: str  # The package to install if the import fails.
    evidence: Evidence = "run"
    is_gpu: bool = False
    is_tunable: bool = False
    supports_bf16: bool = False  # Whether it can run an FP32 file in BF16.
    supports_compute_units: bool = False
    fixed_precision: Precision | None = None  # The only precision in which it runs a checkpoint.
    has_int8_forms: bool = False  # Whether an INT8 form other than the plain one may be faster.
    stock_quantizer: StockQuantizer | None = None
    # If no variant is a baseline, the baseline is the stock ONNX file on its default runtime.
    checkpoint_variants: tuple[CheckpointVariant, ...] = ()


@dataclass(frozen=True)
class OptionHelp:
    """A backend's help text and metavar for an export option. None keeps the default."""

    help: str | None = None
    metavar: str | None = None


@dataclass(frozen=True)
class BackendSpec:
    """An artifact format. Its `package` has the modules `artifact` and `exporter`."""

    name: str  # The export subcommand, and `Manifest.format`.
    title: str
    summary: str  # The help of the export subcommand.
    package: str
    runtimes: tuple[RuntimeSpec, ...]  # The first is the default.
    # The distributions whose versions a machine description records.
    distributions: tuple[str, ...] = ()

    # Files.
    suffixes: tuple[str, ...] = ()  # The first is the default.
    # Tests a file header. If None, the format is detected by `directory_marker` or by suffix.
    signature: Callable[[bytes], bool] | None = None
    # The name of the file that identifies an artifact that is a directory.
    directory_marker: str | None = None
    # The suffix that replaces the artifact's in the name of its weights file.
    weights_suffix: str | None = None
    sidecar_suffixes: tuple[str, ...] = ()  # Appended to the artifact's name.
    # The suffix of the ONNX sidecar from which the artifact can be rebuilt.
    onnx_sidecar_suffix: str | None = None
    # The artifact is the pipeline's graph itself: it needs no conversion, and can be a source.
    stores_onnx_graph: bool = False

    # Precision.
    precisions: tuple[Precision, ...] = ("fp32", "fp16", "int8")
    # Also the precision of the float operators of an INT8 artifact.
    default_precision: Precision = "fp32"
    int8: Int8Scheme = Int8Scheme()
    accumulates_in_fp16: bool = False  # Applies on Arm, where other runtimes accumulate in FP32.
    fp32_note: str | None = None  # Shown for an artifact that has FP32 layers.

    # The inputs and outputs that are exposed to an application.
    default_input: InputKind = "tensor"
    is_single_sample: bool = False  # Whether the artifact supports only batch size 1.
    optimizes_for_batch: bool = False  # Whether --batch selects the batch size to optimize for.
    # The layout of feature maps. "chw" has no batch axis.
    layout: Literal["nchw", "nhwc", "chw"] = "nchw"
    # With --dynamic-size, it takes any size, those between the smallest and the largest of
    # `InputSpec.sizes`, or only those sizes. "fixed" rejects the option.
    size_policy: Literal["fixed", "any", "bounded", "listed"] = "fixed"
    supports_nms: bool = False  # It can convert NonMaxSuppression, which --nms adds.
    image_type: str | None = None  # The runtime's own type for an image input, if it has one.
    image_has_pixel_range: bool = True  # False if `image_type` has no value range to state.
    # The outputs other than the logits, for a classifier with an image input.
    classifier_outputs: tuple[str, ...] = ()

    # Whether the converter reads a PyTorch module, and itself rounds an FP32 graph to FP16.
    converts_from_pytorch: bool = False
    # The supported subset of `batch`, `max_batch`, `tune`, `runtime`, `lowering`, `chunk`, `form`,
    # `full_integer` and `target`.
    export_options: frozenset[str] = frozenset()
    option_help: Mapping[str, OptionHelp] = field(default_factory=dict, compare=False)

    @property
    def artifact(self) -> "ArtifactStore":
        return cast("ArtifactStore", importlib.import_module(f"{self.package}.artifact"))

    @property
    def exporter(self) -> "Exporter":
        return cast("Exporter", importlib.import_module(f"{self.package}.exporter"))

    @property
    def module_exporter(self) -> "ModuleExporter":
        """The exporter of a backend that sets `converts_from_pytorch`."""
        return cast("ModuleExporter", self.exporter)
