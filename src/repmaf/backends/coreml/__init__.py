"""Core ML packages, on macOS or in a reference interpreter."""

from repmaf.backends.spec import BackendSpec, Int8Scheme, OptionHelp, RuntimeSpec

LABEL_NAME = "label"
PROBABILITIES_NAME = f"{LABEL_NAME}_probs"  # coremltools derives this name.

BACKEND = BackendSpec(
    name="coreml",
    title="Core ML",
    summary="A Core ML package for Xcode.",
    package=__name__,
    runtimes=(
        RuntimeSpec(
            name="coreml",
            title="Core ML",
            format="coreml",
            session_class=f"{__name__}.session:CoreMLSession",
            package="coremltools",
            supports_compute_units=True,
        ),
        RuntimeSpec(
            name="mil",
            title="MIL interpreter",
            format="coreml",
            session_class=f"{__name__}.interpreter:InterpreterSession",
            package="coremltools",
            evidence="interpreted",
        ),
    ),
    distributions=("coremltools",),
    suffixes=(".mlpackage",),
    directory_marker="Manifest.json",
    default_precision="fp16",
    int8=Int8Scheme(symmetric=True, has_float_products=True),
    fp32_note="The Neural Engine doesn't run FP32 layers.",
    default_input="image",
    size_policy="listed",
    supports_nms=True,
    image_type="an image",
    image_has_pixel_range=False,
    classifier_outputs=(LABEL_NAME, PROBABILITIES_NAME),
    export_options=frozenset({"batch"}),
    option_help={
        "batch": OptionHelp(
            "The batch sizes of a tensor input. Default: 1,2,4,8,16,32,64.", metavar="N,..."
        )
    },
)
