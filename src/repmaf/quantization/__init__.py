"""Post-training INT8 quantization of ONNX graphs: calibration, Q/DQ and accuracy recovery."""
