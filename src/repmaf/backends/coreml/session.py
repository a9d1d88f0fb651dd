"""The Core ML framework, which is available only on macOS."""

import platform
import threading
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from shutil import copyfile, copytree
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import Self

from repmaf.backends.coreml.artifact import import_coremltools, read_package
from repmaf.backends.coreml.package_session import PackageSession
from repmaf.backends.session import Inputs, SessionOptions
from repmaf.errors import RuntimeUnavailableError
from repmaf.types import ComputeUnits
from repmaf.utils.files import create_temporary_directory, translate_os_errors

_COMPUTE_UNITS = {"all": "ALL", "cpu": "CPU_ONLY", "cpu-gpu": "CPU_AND_GPU", "cpu-ne": "CPU_AND_NE"}


class CoreMLSession(PackageSession):
    def __init__(self, path: Path, compute_units: ComputeUnits) -> None:
        ct = import_coremltools()
        self.runtime = self.describe_runtime()
        super().__init__(read_package(path))
        self._units = ct.ComputeUnit[_COMPUTE_UNITS[compute_units]]
        # coremltools only emits a warning if a package fails to compile or load.
        with (
            create_temporary_directory() as directory,
            warnings.catch_warnings(record=True, action="always") as caught_warnings,
        ):
            # MLModel rewrites the Manifest.json that it opens, and keeps its own compiled model.
            with translate_os_errors("write", directory):
                package_copy = copytree(path, directory / "model.mlpackage", copy_function=copyfile)
            try:
                self._model = ct.models.MLModel(str(package_copy), compute_units=self._units)
                self._compiled_path = self._model.get_compiled_model_path()
            except Exception as error:  # coremltools raises a bare Exception.
                reason = caught_warnings[-1].message if caught_warnings else error
                raise RuntimeUnavailableError(f"Core ML can't load {path.name}: {reason}") from None

    @classmethod
    def describe_runtime(cls) -> str:
        release = platform.mac_ver()[0]
        if platform.system() != "Darwin" or int(release.partition(".")[0]) < 13:
            raise RuntimeUnavailableError("Core ML runs these packages only on macOS 13 or later.")
        return f"Core ML on macOS {release}, coremltools {import_coremltools().__version__}"

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        return cls(source, options.compute_units)

    def predict_outputs(self, inputs: Inputs) -> Mapping[str, Any]:
        features: dict[str, Any] = {}
        for name, values in inputs.items():
            if self.manifest.input.kind == "image":
                features[name] = Image.fromarray(values[0])
            else:
                features[name] = _get_persistent_buffer(
                    name, values.shape, values.dtype, threading.get_ident()
                )
                features[name][...] = values
        try:
            outputs: Mapping[str, Any] = self._model.predict(features)
        except RuntimeError as error:
            raise RuntimeUnavailableError(f"Core ML can't run the package: {error}") from None
        return outputs

    @property
    def device(self) -> str:  # type: ignore[override]
        """The operators that are placed on each compute unit at batch 1."""
        try:
            return self._describe_placement()
        except Exception as error:  # The compute plan requires macOS 14.4, but inference doesn't.
            return f"compute units {self._units.name}, placement unknown ({error})"

    def _describe_placement(self) -> str:
        ct = import_coremltools()
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(
            self._compiled_path, compute_units=self._units
        )
        devices = ct.models.compute_device
        names = {
            devices.MLNeuralEngineComputeDevice: "Neural Engine",
            devices.MLGPUComputeDevice: "GPU",
            devices.MLCPUComputeDevice: "CPU",
        }
        operator_counts: dict[str, Counter[str]] = {name: Counter() for name in names.values()}
        for operation in plan.model_structure.program.functions["main"].block.operations:
            # Constants have no device.
            if usage := plan.get_compute_device_usage_for_mlprogram_operation(operation):
                name = names[type(usage.preferred_compute_device)]
                operator_counts[name][operation.operator_name.rpartition(".")[2]] += 1
        return "; ".join(
            f"{name}: {', '.join(f'{count} {kind}' for kind, count in kinds.items()) or 'nothing'}"
            for name, kinds in operator_counts.items()
        )


@cache
def _get_persistent_buffer(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], thread_id: int
) -> NDArray[Any]:
    """Return a buffer that is never freed: Core ML releases inputs later, without the GIL."""
    return np.empty(shape, dtype)
