"""Classify an image with ncnn and no repmaf: python ncnn_example.py MODEL.param IMAGE"""

import json
import sys
from pathlib import Path

import ncnn
import numpy as np
from example_input import load_batch

param_path = Path(sys.argv[1])
manifest = json.loads(Path(f"{param_path}.json").read_bytes())
pixels = load_batch(sys.argv[2], manifest, channels_last=True)[0]
planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
with ncnn.Net() as net:
    if net.load_param(str(param_path)) or net.load_model(str(param_path.with_suffix(".bin"))):
        sys.exit(f"ncnn failed to load {param_path} or its .bin file.")
    with net.create_extractor() as extractor:
        extractor.input("in0", ncnn.Mat(planes).clone())
        logits = np.array(extractor.extract("out0")[1])
print(manifest["labels"][logits.argmax()], logits.max())
