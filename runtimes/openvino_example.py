"""Classify an image with OpenVINO and no repmaf: python openvino_example.py MODEL.onnx IMAGE"""

import json
import os
import sys

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import onnx
import openvino
from example_input import load_batch

metadata = {entry.key: entry.value for entry in onnx.load(sys.argv[1]).metadata_props}
manifest = json.loads(metadata["repmaf.manifest"])
# By default, OpenVINO computes in BF16 on CPUs that support it.
model = openvino.Core().compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
logits = model(load_batch(sys.argv[2], manifest))["logits"][0]
print(manifest["labels"][logits.argmax()], logits.max())
