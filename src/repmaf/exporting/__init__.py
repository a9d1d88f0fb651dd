"""The export pipeline, from a checkpoint or an ONNX file to a verified artifact."""
