"""Small ONNX files as other exporters write them, built from ONNX's text format."""

import numpy as np
import onnx
import onnxruntime

IMAGE = "float[N,3,12,10] x"
STEM = "s = Conv<pads=[1,1,1,1]>(x, w3, b)\n r = Relu(s)\n"
HEAD = "p = GlobalAveragePool(a)\n f = Flatten(p)\n y = Gemm<transB=1>(f, fc)\n"
BRANCHES = """
    c3 = Conv<pads=[1,1,1,1]>(r, k3)
    n3 = BatchNormalization(c3, gamma, b, mean, var)
    c1 = Conv(r, k1, b)
    n0 = BatchNormalization(r, var, mean, b, gamma)
    t = Sum(n3, c1, n0)
    a = Relu(t)
"""
WEIGHT_SHAPES = {
    "w3": (4, 3, 3, 3),
    "k3": (4, 4, 3, 3),
    "k1": (4, 4, 1, 1),
    "fc": (3, 4),
    "b": (4,),
    "mean": (4,),
    "gamma": (4,),
    "var": (4,),
}


def build_model(body, inputs=IMAGE, outputs="float[N,3] y", opset=17, functions="", **constants):
    """Parse the nodes in `body`. A constant is an array, or the shape of a random weight."""
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    ir_version = max(ir_version, 8 if functions else 4)
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{{body}}} {functions}")
    used_names = {name for node in model.graph.node for name in node.input}
    generator = np.random.default_rng(0)
    for name, value in (WEIGHT_SHAPES | constants).items():
        if isinstance(value, tuple):
            is_positive = name in ("gamma", "var")
            value = generator.uniform(0.5 if is_positive else -0.5, 1, value).astype(np.float32)
        if name in used_names:
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def write_model(directory, *arguments, **options):
    path = directory / "model.onnx"
    onnx.save(build_model(*arguments, **options), path)
    return path


def run_model(model, *arrays):
    """Return the outputs of an ONNX model or file for positional inputs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(content, options)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), arrays, strict=True)})
