"""The MIL operators of repmaf's and coremltools' conversions, in NumPy.

Parameters have MIL's input names, so an unsupported input raises TypeError. An unsupported value,
or one that Core ML rejects, raises NotImplementedError.
"""

from repmaf.backends.coreml.interpreter_operators import (
    arithmetic,
    resampling,
    selection,
    tensors,
    windows,
)

OPERATORS = {
    **arithmetic.OPERATORS,
    **resampling.OPERATORS,
    **selection.OPERATORS,
    **tensors.OPERATORS,
    **windows.OPERATORS,
}
