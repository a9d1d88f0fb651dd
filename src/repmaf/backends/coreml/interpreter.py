"""A slow NumPy interpreter of a package's MIL program, for systems that have no Core ML.

Each operator computes in float32, and its result is rounded to its declared type.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.coreml.artifact import import_coremltools, read_package, to_mil_name
from repmaf.backends.coreml.interpreter_operators import OPERATORS
from repmaf.backends.coreml.package_session import PackageSession
from repmaf.backends.session import Inputs, SessionOptions
from repmaf.errors import InputError
from repmaf.types import Evidence
from repmaf.utils.suppression import suppress_library_output


class Interpreter:
    def __init__(self, function: Any) -> None:
        types = import_coremltools().converters.mil.mil.types
        # Each declared type maps to the NumPy types that a result is converted to, in order.
        self._conversions: dict[Any, tuple[type, ...]] = {
            types.bool: (np.bool_,),
            types.fp16: (np.float16, np.float32),
            types.fp32: (np.float32,),
            types.int16: (np.int16, np.int32),
            types.int32: (np.int32,),
            types.uint16: (np.uint16, np.int32),
        }
        operations = list(function.operations)
        self._operations = [operation for operation in operations if operation.op_type != "const"]
        if unknown := sorted(
            {operation.op_type for operation in self._operations} - OPERATORS.keys()
        ):
            raise InputError(
                f"The reference interpreter doesn't support these operators: {', '.join(unknown)}."
            )
        constants = (
            operation.outputs[0] for operation in operations if operation.op_type == "const"
        )
        self._constants = {
            var.name: self._round_to_declared_type(var.val, var) for var in constants
        }
        self.result_names = [
            var.name for operation in self._operations for var in operation.outputs
        ]
        self._last_use = {
            var.name: operation
            for operation in self._operations
            for var in operation.get_flattened_inputs()
        }

    def evaluate_program(
        self, inputs: Mapping[str, Any], output_names: Iterable[str]
    ) -> dict[str, Any]:
        values = {**self._constants, **inputs}
        output_names = set(output_names)
        with np.errstate(all="ignore"):  # An overflow becomes infinity, and fails parity.
            for operation in self._operations:
                results = self._apply_operator(operation, values)
                for var, result in zip(operation.outputs, results, strict=True):
                    _check_declared_shape(result, var)
                    values[var.name] = self._round_to_declared_type(result, var)
                for var in operation.get_flattened_inputs():
                    if self._last_use[var.name] is operation and var.name not in output_names:
                        values.pop(var.name, None)
        return {name: values[name] for name in output_names if name in values}

    @staticmethod
    def _apply_operator(operation: Any, values: Mapping[str, Any]) -> tuple[Any, ...]:
        arguments = {
            name: [values[x.name] for x in var]
            if isinstance(var, list | tuple)
            else values[var.name]
            for name, var in operation.inputs.items()
        }
        try:
            results = OPERATORS[operation.op_type](**arguments)
        except (IndexError, NotImplementedError, TypeError, ValueError) as error:
            raise InputError(
                "The reference interpreter doesn't support this form of "
                f"{operation.op_type}: {error}."
            ) from None
        return results if isinstance(results, tuple) else (results,)

    def _round_to_declared_type(self, value: Any, var: Any) -> Any:
        if isinstance(value, np.ndarray | np.number | np.bool_):
            for dtype in self._conversions.get(var.dtype, ()):
                value = value.astype(dtype, copy=False)
        return value


def _check_declared_shape(value: Any, var: Any) -> None:
    """Raise InputError if `value` contradicts a static size that coremltools inferred for `var`."""
    if isinstance(value, np.ndarray) and var.shape:
        sizes = zip(value.shape, var.shape, strict=False)
        if value.ndim != var.rank or any(isinstance(y, Real) and x != y for x, y in sizes):
            raise InputError(
                f"The package's {var.op.op_type} declares the shape {var.shape}, but its result "
                f"has the shape {value.shape}."
            )


class InterpreterSession(PackageSession):
    runtime = "repmaf's reference interpreter, not Core ML"
    evidence: Evidence = "interpreted"

    def __init__(self, path: Path) -> None:
        package = read_package(path)
        super().__init__(package)
        spec = package.spec
        load = import_coremltools().converters.mil.frontend.milproto.load.load
        try:
            with suppress_library_output("coremltools"):
                program = load(spec, spec.specificationVersion, str(package.weights_directory))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(f"{path} is corrupt ({error}). Copy or export it again.") from None
        self._interpreter = Interpreter(program.functions["main"])
        self._output_names = [output.name for output in spec.description.output]

    @classmethod
    def describe_runtime(cls) -> str:
        return f"the reference interpreter, with coremltools {import_coremltools().__version__}"

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        return cls(source)

    def predict_outputs(self, inputs: Inputs) -> Mapping[str, Any]:
        return self._interpreter.evaluate_program(self._convert_inputs(inputs), self._output_names)

    def trace_blocks(self, inputs: Inputs, block_names: Sequence[str]) -> dict[str, NDArray[Any]]:
        values = self._interpreter.evaluate_program(
            self._convert_inputs(self._prepare_features(inputs)), map(to_mil_name, block_names)
        )
        return {
            name: values[to_mil_name(name)] for name in block_names if to_mil_name(name) in values
        }

    def iterate_tensors(self, sample: Inputs) -> Iterator[NDArray[Any]]:
        values = self._interpreter.evaluate_program(
            self._convert_inputs(self._prepare_features(sample)), self._interpreter.result_names
        )
        arrays = (np.asarray(value) for _, value in sorted(values.items()))
        return (array for array in arrays if array.dtype.kind == "f")

    def _convert_inputs(self, inputs: Inputs) -> dict[str, NDArray[Any]]:
        if self.manifest.input.kind == "image":  # Core ML passes an image as NCHW floats.
            return {name: x.transpose(0, 3, 1, 2).astype(np.float32) for name, x in inputs.items()}
        return dict(inputs)
