"""Loading and validating a source ONNX file, which another tool wrote and which has no manifest."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from repmaf.backends.library_errors import translate_library_errors
from repmaf.errors import InputError
from repmaf.graph.opset import IR_VERSION
from repmaf.graph.protos import get_metadata, iterate_graphs
from repmaf.manifest.schema import Source
from repmaf.utils.files import hash_file, translate_os_errors
from repmaf.utils.suppression import suppress_library_output
from repmaf.utils.text import format_truncated_list

MIN_OPSET = 9
MAX_MODEL_BYTES = onnx.checker.MAXIMUM_PROTOBUF
_STANDARD_DOMAINS = ("", "ai.onnx")
_QUANTIZED_OPERATORS = ("ConvInteger", "DequantizeLinear", "MatMulInteger", "QuantizeLinear")
_QUANTIZED_PREFIXES = ("DynamicQuantize", "QLinear")
_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MODULE_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_CLASS_NAMES_KEY = "names"
_LITERAL_ERRORS = (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError)


@dataclass(frozen=True)
class SourceFile:
    """A source ONNX file in memory.

    Attributes:
        path: The file.
        data_paths: Its external data files.
        proto: The unmodified model, with its external data loaded.
        model: The same model with no functions, metadata or inferred shapes. Only its true inputs
            are listed, each node has a unique name, and each value has its type.
    """

    path: Path
    data_paths: tuple[Path, ...]
    proto: onnx.ModelProto
    model: ir.Model

    def describe_source(self) -> Source:
        """Return the identity of the file for a manifest."""
        producer = f" from {self.proto.producer_name}" if self.proto.producer_name else ""
        architecture = f"ONNX opset {self.model.opset_imports['']}{producer}"
        return Source(sha256=hash_file(self.path), architecture=architecture)

    def read_class_names(self) -> tuple[str, ...]:
        """Return the class names that Ultralytics stores in the metadata, or () without them."""
        with suppress(*_LITERAL_ERRORS):
            names = ast.literal_eval(get_metadata(self.proto)[_CLASS_NAMES_KEY])
            return tuple(" ".join(str(names[index]).split()) for index in range(len(names)))
        return ()


def load_source_file(path: Path) -> SourceFile:
    """Load the ONNX file at `path`.

    Raises:
        InputError: If it is corrupt or too large, its external data is missing or outside its
            directory, or it isn't an FP32 graph of standard operators.
    """
    _require_size_limit(path, path.stat().st_size)
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):
        raise InputError(f"{path} is truncated or corrupt. Copy or export it again.")
    data_paths = _load_external_data(proto, path)
    with translate_library_errors("ONNX", "read"), suppress_library_output("onnx_ir"):
        model = ir.from_proto(proto)
        ir.to_proto(model)  # Only this rejects a name that isn't UTF-8, or an untyped attribute.
        passes.InlinePass()(model)
        _require_standard_operators(model, path)
        _prepare_model(model)
    _require_fp32(model, path)
    return SourceFile(path, data_paths, proto, model)


def _require_size_limit(path: Path, byte_count: int) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise InputError(
            f"{path} has {byte_count / 1e9:.1f} GB of weights, and the limit of a single ONNX file "
            f"is {MAX_MODEL_BYTES / 1e9:.1f} GB."
        )


def _load_external_data(proto: onnx.ModelProto, path: Path) -> tuple[Path, ...]:
    """Load the external data of `proto` in place, and return the paths of its files."""
    locations = sorted(set(_iterate_data_locations(proto)))
    data_paths = tuple(path.parent / location for location in locations)
    byte_count = path.stat().st_size
    for location, data_path in zip(locations, data_paths, strict=True):
        if "\0" in location or not data_path.resolve().is_relative_to(path.parent.resolve()):
            raise InputError(
                f"{path} keeps weights in {location!r}, which is outside its directory. Save the "
                "model again with its external data next to it."
            )
        with translate_os_errors(f"read the external data of {path} from", data_path):
            byte_count += data_path.stat().st_size
    _require_size_limit(path, byte_count)
    with (
        translate_os_errors("read the external data of", path),
        translate_library_errors("ONNX", "read the external data of"),
    ):
        onnx.load_external_data_for_model(proto, str(path.parent))
    return data_paths


def _iterate_data_locations(proto: onnx.ModelProto) -> Iterator[str]:
    for graph in iterate_graphs(proto.graph):
        attributes = (x.t for node in graph.node for x in node.attribute if x.HasField("t"))
        for tensor in (*graph.initializer, *attributes):
            yield from (entry.value for entry in tensor.external_data if entry.key == "location")


def _require_standard_operators(model: ir.Model, path: Path) -> None:
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if node.op_type in _QUANTIZED_OPERATORS or node.op_type.startswith(_QUANTIZED_PREFIXES):
            raise InputError(
                f"{path} is quantized already: it has a {node.op_type} node. Pass the FP32 file, "
                "and add --precision int8."
            )
    if names := {f"{x.domain}::{x.op_type}" for x in nodes if x.domain not in _STANDARD_DOMAINS}:
        raise InputError(
            f"{path} has operators outside the ONNX standard: "
            f"{format_truncated_list(sorted(names))}. Export it without custom operators, and "
            "without a runtime's optimizer."
        )
    opset = max(model.opset_imports.get(domain, 0) for domain in _STANDARD_DOMAINS)
    max_opset = onnx.defs.onnx_opset_version()
    if not MIN_OPSET <= opset <= max_opset:
        raise InputError(
            f"{path} has opset {opset}, but repmaf reads opsets {MIN_OPSET} to {max_opset}. "
            "Export it with one of those."
        )
    model.opset_imports.clear()
    model.opset_imports[""] = opset


def _prepare_model(model: ir.Model) -> None:
    """Establish the properties of `SourceFile.model`, in place."""
    model.ir_version = max(model.ir_version, IR_VERSION)
    model.graph.sort()
    for node in model.graph.all_nodes():
        node.name = _get_module_path(node) or node.name or node.op_type
        for value in node.outputs:
            value.shape = None  # A declared shape is often stale, or valid for one batch size.
    passes.RemoveInitializersFromInputsPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(strict_mode=False, data_prop=False)(model)
    for graph in model.graphs():
        outputs = (value for node in graph for value in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *outputs):
            value.metadata_props.clear()
            value.doc_string = None
    # The metadata contains stack traces, and therefore the user's paths.
    passes.ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    model.doc_string = None
    model.graph.name = "main_graph"


def _get_module_path(node: ir.Node) -> str | None:
    """Return the path of the PyTorch module of `node`, if the dynamo exporter recorded it."""
    with suppress(*_LITERAL_ERRORS):
        return str(ast.literal_eval(node.metadata_props[_MODULE_SCOPES_KEY])[-2])
    return None


def _require_fp32(model: ir.Model, path: Path) -> None:
    # Weights that are only stored in FP16 are cast, and need no FP16 arithmetic.
    nodes = (x for x in model.graph.all_nodes() if x.op_type not in ("Cast", "Constant"))
    results = (value for node in nodes for value in node.outputs)
    for value in (*model.graph.inputs, *results, *model.graph.outputs):
        if value.dtype in _HALF_TYPES:
            raise InputError(
                f"{path} isn't an FP32 model: its value {value.name} is {value.dtype}. Pass the "
                "FP32 file, and add --precision fp16."
            )
