"""Classify an image with LiteRT and no repmaf: python litert_example.py MODEL.tflite IMAGE"""

import json
import sys

from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools.flatbuffer_utils import read_model
from example_input import load_batch

model = read_model(sys.argv[1])
metadata = next(entry for entry in model.metadata if entry.name == b"repmaf.manifest")
manifest = json.loads(bytes(model.buffers[metadata.buffer].data))
runner = Interpreter(sys.argv[1]).get_signature_runner()
logits = runner(input=load_batch(sys.argv[2], manifest, channels_last=True))["logits"][0]
print(manifest["labels"][logits.argmax()], logits.max())
