"""Classify an image with Core ML and no repmaf: python coreml_example.py MODEL.mlpackage IMAGE

For a package with image input, on a Mac. This has not been run.
"""

import json
import shutil
import sys
import tempfile

import coremltools
from example_input import load_image

with tempfile.TemporaryDirectory() as directory:  # MLModel rewrites the package that it opens.
    model = coremltools.models.MLModel(shutil.copytree(sys.argv[1], f"{directory}/a.mlpackage"))
manifest = json.loads(model.user_defined_metadata["repmaf.manifest"])
result = model.predict({"input": load_image(sys.argv[2], manifest)})
print(result["label"], result["logits"].max())
