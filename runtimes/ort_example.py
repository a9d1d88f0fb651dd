"""Classify an image with ONNX Runtime and no repmaf: python ort_example.py MODEL.onnx IMAGE"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from example_input import load_batch

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
manifest = json.loads(session.get_modelmeta().custom_metadata_map["repmaf.manifest"])
logits = session.run(["logits"], {"input": load_batch(sys.argv[2], manifest)})[0][0]
print(manifest["labels"][logits.argmax()], logits.max())
