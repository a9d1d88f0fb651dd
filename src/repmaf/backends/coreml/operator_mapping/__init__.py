"""The mapping from ONNX operators to MIL operations. Importing it imports coremltools.

A converter takes a node and its operands, and returns the result or a list of results. An operand
is a NumPy array if it is constant, None if it is omitted, and otherwise a MIL variable. A form
that Core ML lacks raises ValueError. Static sizes come from the graph, so that a program has shape
arithmetic, which the Neural Engine doesn't run, only where its sizes vary.
"""

from repmaf.backends.coreml.operator_mapping import arithmetic, layers, selection, tensors

CONVERTERS = {
    **arithmetic.CONVERTERS,
    **layers.CONVERTERS,
    **selection.CONVERTERS,
    **tensors.CONVERTERS,
}
