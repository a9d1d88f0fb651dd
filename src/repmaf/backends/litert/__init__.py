"""LiteRT FlatBuffers."""

from repmaf.backends.spec import BackendSpec, Int8Scheme, RuntimeSpec, StockQuantizer


def _has_litert_signature(header: bytes) -> bool:
    return header[4:8] == b"TFL3"


BACKEND = BackendSpec(
    name="litert",
    title="LiteRT",
    summary="A .tflite file for Android, verified on LiteRT.",
    package=__name__,
    runtimes=(
        RuntimeSpec(
            name="litert",
            title="LiteRT",
            format="litert",
            session_class=f"{__name__}.session:LiteRtSession",
            package="ai-edge-litert",
            stock_quantizer=StockQuantizer(
                "AI Edge Quantizer", f"{__name__}.stock_quantizer:quantize_with_ai_edge"
            ),
        ),
    ),
    distributions=("ai-edge-litert",),
    suffixes=(".tflite",),
    signature=_has_litert_signature,
    int8=Int8Scheme(operators=frozenset({"HardSwish", "LeakyRelu", "Sigmoid", "Sub", "Tanh"})),
    is_single_sample=True,
    layout="nhwc",
    supports_nms=True,
    converts_from_pytorch=True,
    export_options=frozenset({"full_integer", "target"}),
)
