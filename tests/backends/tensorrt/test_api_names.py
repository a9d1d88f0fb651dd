"""Each name that the TensorRT code uses, looked up in the real bindings of each version."""

import ast
import json
import subprocess

import pytest

from support import ROOT, get_environment_path, require_format, run_peer_python, run_python

SOURCES = [
    *(ROOT / "src/repmaf/backends/tensorrt").glob("*.py"),
    ROOT / "src/repmaf/backends/cuda_api.py",
]
# The code names each variable after what it holds. "" is the module itself.
TENSORRT = {
    "trt": "",
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "_engine": "ICudaEngine",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "_runtime": "Runtime",
}
RTX_ONLY = {
    "rtx": "",
    "rtx_config": "IBuilderConfig",
    "rtx_engine": "ICudaEngine",
    "_rtx_config": "IRuntimeConfig",
}
CUDA = {"cudart": "", "directions": "cudaMemcpyKind", "properties": "cudaDeviceProp"}
LOOKUP_SCRIPT = """
import importlib, json, operator, sys
module = importlib.import_module(sys.argv[1])
for name in json.loads(sys.argv[2]):
    operator.attrgetter(name)(module)
print(module.__file__)
"""
# Every symbol that the bindings link to. With stubs, they import without NVIDIA's libraries.
SYMBOLS = (
    "createInferBuilder_INTERNAL createInferRefitter_INTERNAL createInferRuntime_INTERNAL "
    "createNvOnnxParserRefitter_INTERNAL createNvOnnxParser_INTERNAL getBuilderPluginRegistry "
    "getNvOnnxParserVersion getPluginRegistry initLibNvInferPlugins"
)


def find_used_names(variables):
    names = set()
    for source in SOURCES:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Attribute):
                root, _, rest = ast.unparse(node).removeprefix("self.").partition(".")
                if root in variables and rest and "(" not in rest and "__" not in rest:
                    names.add(f"{variables[root]}.{rest}".lstrip("."))
    return sorted(names)


def resolve_api_names(module, names, peer=None, **variables):
    arguments = "-c", LOOKUP_SCRIPT, module, json.dumps(names)
    return run_peer_python(peer, *arguments, **variables) if peer else run_python(*arguments)


def test_listed_variables_occur_in_source():
    assert [
        name
        for name, kind in (TENSORRT | RTX_ONLY | CUDA).items()
        if not find_used_names({name: kind})
    ] == []


def test_tensorrt_rtx_defines_used_api_names_and_lookup_rejects_unknown_name():
    require_format("tensorrt")
    process = resolve_api_names("tensorrt_rtx", find_used_names(TENSORRT | RTX_ONLY))
    assert process.returncode == 0, process.stderr
    assert (
        "execute_async_v2"
        in resolve_api_names("tensorrt_rtx", ["IExecutionContext.execute_async_v2"]).stderr
    )


@pytest.mark.parametrize(("peer", "major"), [("tensorrt-10.3", 10), ("tensorrt-11", 11)])
def test_tensorrt_defines_used_api_names(tmp_path, peer, major):
    get_environment_path("peers")  # Before the compiler is needed.
    stubs = "".join(f"long {name}() {{ return 0; }}\n" for name in SYMBOLS.split())
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = [
            "cc",
            "-shared",
            "-fPIC",
            "-xc",
            "-",
            "-o",
            tmp_path / f"lib{library}.so.{major}",
        ]
        subprocess.run(command, input=stubs.encode(), check=True)
    process = resolve_api_names(
        "tensorrt_bindings", find_used_names(TENSORRT), peer, LD_LIBRARY_PATH=str(tmp_path)
    )
    assert peer in process.stdout, process.stderr


def test_cuda_bindings_12_and_13_define_used_api_names():
    require_format("tensorrt")
    assert resolve_api_names("cuda.bindings.runtime", find_used_names(CUDA)).returncode == 0
    process = resolve_api_names("cuda.bindings.runtime", find_used_names(CUDA), "cuda-bindings-12")
    assert "cuda-bindings-12" in process.stdout, process.stderr
