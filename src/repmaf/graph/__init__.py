"""ONNX graph utilities that passes and exporters share.

`protos`, `validation` and `fp16_range` don't import onnx_ir, which is slow to import and absent
from a device's installation. The other modules work on `onnx_ir.Model`.
"""
