"""Export to a strongly typed TensorRT engine, with its manifest and ONNX file as sidecars."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from repmaf.backends.onnx import exporter as onnx_exporter
from repmaf.backends.sidecar import get_sidecar_path
from repmaf.backends.tensorrt import ONNX_SUFFIX, TIMING_CACHE_SUFFIX
from repmaf.backends.tensorrt.artifact import write_manifest
from repmaf.backends.tensorrt.library import Library, find_library
from repmaf.backends.tensorrt.rewrites import rewrite_unsupported_nodes
from repmaf.errors import InputError, RuntimeUnavailableError, UnsupportedOperatorError
from repmaf.manifest.schema import BatchSizeSpec, Engine, Manifest
from repmaf.types import InputKind

DEFAULT_MAX_BATCH_SIZE = 64
_MIN_PORTABLE_CAPABILITY = 80  # TensorRT-RTX builds for Turing only on request.


def require_tools() -> None:
    _describe_target(find_library())


def resolve_batch_sizes(
    input_kind: InputKind, sizes: Sequence[int], max_size: int | None, input_count: int
) -> BatchSizeSpec:
    if len(sizes) > 1:
        raise InputError(
            "An engine is optimized for one --batch, and takes any size up to --max-batch."
        )
    optimum = sizes[0] if sizes else 1
    if max_size is not None and max_size < optimum:
        raise InputError(f"--batch {optimum} exceeds --max-batch {max_size}.")
    return BatchSizeSpec(optimum=optimum, largest=max_size or max(optimum, DEFAULT_MAX_BATCH_SIZE))


def export_graph(graph: onnx.ModelProto, manifest: Manifest, path: Path, destination: Path) -> None:
    onnx_manifest = manifest.copy_with(format="onnx", batches=BatchSizeSpec(), evidence="run")
    onnx_exporter.export_graph(
        graph, onnx_manifest, get_sidecar_path(path, ONNX_SUFFIX), destination
    )
    library = find_library()
    if manifest.postprocessing.nms and library.name == "tensorrt_rtx":
        raise InputError(
            "TensorRT-RTX has no NMS layer. Remove --nms, or export to ONNX and build the engine "
            "from that file on the target, with `tensorrt` installed."
        )
    cache_path = get_sidecar_path(destination, TIMING_CACHE_SUFFIX)
    timing_cache = cache_path.read_bytes() if cache_path.exists() else b""
    engine, timing_cache = _build_engine(
        library, rewrite_unsupported_nodes(graph), manifest, timing_cache
    )
    path.write_bytes(engine)
    if timing_cache:
        get_sidecar_path(path, TIMING_CACHE_SUFFIX).write_bytes(timing_cache)
    engine_info = Engine(
        library=library.name, version=library.version, gpu=_describe_target(library)
    )
    write_manifest(path, manifest.copy_with(engine=engine_info))


def _is_portable_build(library: Library) -> bool:
    """Return whether `library` is TensorRT-RTX, and the GPU is a default target or is absent."""
    if library.name != "tensorrt_rtx":
        return False
    try:
        from repmaf.backends.cuda_api import get_compute_capability

        capability = get_compute_capability()
    except RuntimeUnavailableError:
        return True
    rtx = library.trt
    return capability >= _MIN_PORTABLE_CAPABILITY and hasattr(
        rtx.ComputeCapability, f"SM{capability}"
    )


def _describe_target(library: Library) -> str:
    if _is_portable_build(library):
        return "RTX GPUs from Ampere on"  # The engine is compiled for the actual GPU at load time.
    try:
        from repmaf.backends.cuda_api import get_gpu_name

        return get_gpu_name()
    except RuntimeUnavailableError as error:
        raise RuntimeUnavailableError(
            f"TensorRT can't build on this machine: {error} To build with no GPU, install "
            "tensorrt-rtx and uninstall tensorrt."
        ) from None


def _build_engine(
    library: Library, model: onnx.ModelProto, manifest: Manifest, timing_cache: bytes
) -> tuple[bytes, bytes]:
    trt = library.trt
    builder = trt.Builder(library.logger)
    # A strongly typed network keeps the ONNX file's precision. TensorRT 11 and RTX are always
    # strongly typed, and TensorRT 10 requires the flag.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(model.SerializeToString()):
        reason = parser.get_error(0) if parser.num_errors else library.pop_errors()
        raise _build_graph_error(model, f"TensorRT can't read the model: {reason}")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    for name, shapes in zip(manifest.input.names, _list_profile_shapes(manifest), strict=True):
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)
    cache = None
    is_rtx = library.name == "tensorrt_rtx"
    targets_current_gpu = is_rtx and not _is_portable_build(library)
    if is_rtx:  # TensorRT-RTX times no kernels during a build, so it has no timing cache.
        rtx = trt
        config.set_flag(rtx.BuilderFlag.REQUIRE_USER_ALLOCATION)  # CUDA graphs need this.
        if targets_current_gpu:
            rtx_config = config
            rtx_config.num_compute_capabilities = 1
            rtx_config.set_compute_capability(rtx.ComputeCapability.CURRENT, 0)
    else:
        cache = _attach_cache(config, timing_cache) or _attach_cache(config, b"")
        library.pop_errors()  # Clear the errors of a rejected cache from another GPU or version.

    engine = builder.build_serialized_network(network, config)
    if engine is None and targets_current_gpu:
        raise RuntimeUnavailableError(
            f"TensorRT-RTX can't build for {_describe_target(library)}, which is not among its "
            "default targets. Run `pip install tensorrt`. TensorRT-RTX reported: "
            f"{library.pop_errors()}"
        )
    if engine is None:
        raise _build_graph_error(model, f"TensorRT can't build the engine: {library.pop_errors()}")
    serialized_cache = cache.serialize() if cache else None
    return bytes(engine), b"" if serialized_cache is None else bytes(serialized_cache)


def _build_graph_error(model: onnx.ModelProto, message: str) -> InputError:
    """Return an error with `message`, which identifies the first node of `model` that it names."""
    for node in model.graph.node:
        if node.name and re.search(rf"(?<!\w){re.escape(node.name)}(?!\w)", message):
            return UnsupportedOperatorError(message, node.output[0])
    return InputError(message)


def _list_profile_shapes(manifest: Manifest) -> list[list[tuple[int, ...]]]:
    """Return the minimum, optimum and maximum shape of each input."""
    batch_sizes = 1, manifest.batches.optimum or 1, manifest.batches.largest or 1
    heights, widths = zip(*manifest.input.sizes, strict=True)
    sizes = (min(heights), min(widths)), manifest.input.size, (max(heights), max(widths))
    profiles = []
    for sample_shape, dynamic_axes in manifest.input.list_sample_shapes():
        shapes = []
        for batch_size, size in zip(batch_sizes, sizes, strict=True):
            sides = dict(zip(dynamic_axes, size, strict=False))
            shape = enumerate((batch_size, *sample_shape))
            shapes.append(tuple(sides.get(axis, length) for axis, length in shape))
        profiles.append(shapes)
    return profiles


def _attach_cache(config: Any, timing_cache: bytes) -> Any:
    cache = config.create_timing_cache(timing_cache)
    return cache if cache is not None and config.set_timing_cache(cache, False) else None
