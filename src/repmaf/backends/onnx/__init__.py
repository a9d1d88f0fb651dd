"""ONNX files, on ONNX Runtime and OpenVINO."""

from repmaf.backends.spec import BackendSpec, Int8Scheme, OptionHelp, RuntimeSpec, StockQuantizer

# These distributions install the same module, and overwrite each other's files.
ONNX_RUNTIME_BUILDS = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-directml",
    "onnxruntime-openvino",
)
# The metadata of a model whose INT8 weights would saturate on an x86 CPU without VNNI.
FULL_RANGE_KEY = "repmaf.full_range_weights"
_ORT_QUANTIZER = StockQuantizer("ORT", f"{__name__}.stock_quantizers:quantize_with_ort")
_NNCF_QUANTIZER = StockQuantizer("NNCF", f"{__name__}.stock_quantizers:quantize_with_nncf", "nncf")


def _has_onnx_signature(header: bytes) -> bool:
    # A model starts with the tag of field 1, its IR version. A safetensors header length may
    # start with the same byte.
    return header[:1] == b"\x08" and header[8:9] != b"{"


BACKEND = BackendSpec(
    name="onnx",
    title="ONNX",
    summary="One ONNX file, verified on ONNX Runtime.",
    package=__name__,
    runtimes=(
        RuntimeSpec(
            name="ort",
            title="ORT",
            format="onnx",
            session_class=f"{__name__}.session:OrtSession",
            package="onnxruntime",
            is_tunable=True,
            has_int8_forms=True,
            stock_quantizer=_ORT_QUANTIZER,
        ),
        RuntimeSpec(
            name="ort-cuda",
            title="ORT CUDA",
            format="onnx",
            session_class=f"{__name__}.cuda_session:OrtCudaSession",
            package="onnxruntime-gpu",
            is_gpu=True,
            stock_quantizer=_ORT_QUANTIZER,
        ),
        RuntimeSpec(
            name="openvino",
            title="OpenVINO",
            format="onnx",
            session_class=f"{__name__}.openvino_session:OpenVinoSession",
            package="openvino",
            is_tunable=True,
            supports_bf16=True,
            stock_quantizer=_NNCF_QUANTIZER,
        ),
    ),
    distributions=("onnx", *ONNX_RUNTIME_BUILDS, "openvino", "nncf"),
    suffixes=(".onnx",),
    signature=_has_onnx_signature,
    stores_onnx_graph=True,
    int8=Int8Scheme(
        operators=frozenset({"LeakyRelu", "Sigmoid"}),
        has_float_products=True,
        saturates_on_x86=True,
    ),
    size_policy="any",
    supports_nms=True,
    export_options=frozenset(
        {"batch", "tune", "runtime", "lowering", "chunk", "form", "full_integer", "target"}
    ),
    option_help={"batch": OptionHelp("The batch size that --tune optimizes for. Default: 1.")},
)
