"""TensorRT and TensorRT-RTX engines."""

from repmaf.backends.spec import MANIFEST_SUFFIX, BackendSpec, Int8Scheme, RuntimeSpec

ONNX_SUFFIX = ".onnx"
TIMING_CACHE_SUFFIX = ".timing"

BACKEND = BackendSpec(
    name="tensorrt",
    title="TensorRT",
    summary="A TensorRT engine, with a copy of its ONNX file.",
    package=__name__,
    runtimes=(
        RuntimeSpec(
            name="trt",
            title="TensorRT",
            format="tensorrt",
            session_class=f"{__name__}.session:TrtSession",
            package="cuda-bindings",
            is_gpu=True,
        ),
    ),
    distributions=("cuda-bindings", "tensorrt", "tensorrt-rtx"),
    suffixes=(".engine", ".plan", ".trt"),
    sidecar_suffixes=(MANIFEST_SUFFIX, ONNX_SUFFIX, TIMING_CACHE_SUFFIX),
    onnx_sidecar_suffix=ONNX_SUFFIX,
    int8=Int8Scheme(symmetric=True, has_float_products=True),
    size_policy="bounded",
    supports_nms=True,
    optimizes_for_batch=True,
    export_options=frozenset({"batch", "max_batch"}),
)
