"""A minimal format: a compressed ONNX graph with a manifest sidecar."""

from repmaf.backends.spec import MANIFEST_SUFFIX, BackendSpec, RuntimeSpec

BACKEND = BackendSpec(
    name="toy",
    title="Toy",
    summary="A compressed ONNX graph.",
    package=__name__,
    runtimes=(
        RuntimeSpec(
            name="toy",
            title="Toy",
            format="toy",
            session_class=f"{__name__}.session:ToySession",
            package="onnxruntime",
        ),
    ),
    suffixes=(".toy",),
    sidecar_suffixes=(MANIFEST_SUFFIX,),
    precisions=("fp32",),
    is_single_sample=True,
)
