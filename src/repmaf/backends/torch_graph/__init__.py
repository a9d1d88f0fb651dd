"""ONNX graphs as PyTorch modules, for the converters that read PyTorch.

`preparation` fixes the shapes and applies a backend's decomposition rules, and `module` runs each
remaining node as one PyTorch call, from the tables in `layout`, `operators` and `windows`.
"""
