"""ncnn models: a .param file of layers and a .bin file of weights."""

from repmaf.backends.spec import MANIFEST_SUFFIX, BackendSpec, Int8Scheme, RuntimeSpec

WEIGHTS_SUFFIX = ".bin"

BACKEND = BackendSpec(
    name="ncnn",
    title="ncnn",
    summary="A .param file and its .bin file, verified on ncnn.",
    package=__name__,
    runtimes=(
        RuntimeSpec(
            name="ncnn",
            title="ncnn",
            format="ncnn",
            session_class=f"{__name__}.session:NcnnSession",
            package="ncnn",
        ),
    ),
    distributions=("ncnn",),
    suffixes=(".param",),
    weights_suffix=WEIGHTS_SUFFIX,
    sidecar_suffixes=(MANIFEST_SUFFIX,),
    int8=Int8Scheme(symmetric=True, has_integer_maps=False, has_group_scales=True),
    accumulates_in_fp16=True,
    is_single_sample=True,
    layout="chw",
    size_policy="any",
    image_type="a Mat from pixels",
    converts_from_pytorch=True,
    export_options=frozenset({"target"}),
)
