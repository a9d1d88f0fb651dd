"""Fuse re-parameterizable vision networks and export, verify and benchmark them."""

import importlib
import os
from typing import TYPE_CHECKING

from repmaf.errors import InputError, ParityError, RepmafError, RuntimeUnavailableError
from repmaf.version import __version__ as __version__

# These libraries send telemetry unless it is disabled before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from repmaf.api.bench import bench as bench
    from repmaf.api.compress import compress as compress
    from repmaf.api.demo import demo as demo
    from repmaf.api.doctor import doctor as doctor
    from repmaf.api.ensemble import ensemble as ensemble
    from repmaf.api.export import export as export
    from repmaf.api.inspect import inspect as inspect
    from repmaf.api.predict import predict as predict
    from repmaf.api.report import report as report
    from repmaf.api.table import table as table
    from repmaf.api.train import train as train
    from repmaf.api.tune import tune as tune
    from repmaf.api.verify import verify as verify
    from repmaf.checkpoints.loading import load_checkpoint as load_checkpoint
    from repmaf.models.fusing import fuse as fuse
    from repmaf.models.network import build_model as build_model
else:
    # Imported on first use: `--help` must be fast, and a device installation has no torch.
    _MODULE_BY_NAME = {
        "bench": "api.bench",
        "build_model": "models.network",
        "compress": "api.compress",
        "demo": "api.demo",
        "doctor": "api.doctor",
        "ensemble": "api.ensemble",
        "export": "api.export",
        "fuse": "models.fusing",
        "inspect": "api.inspect",
        "load_checkpoint": "checkpoints.loading",
        "predict": "api.predict",
        "report": "api.report",
        "table": "api.table",
        "train": "api.train",
        "tune": "api.tune",
        "verify": "api.verify",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'repmaf' has no attribute {name!r}")
        return getattr(importlib.import_module(f"repmaf.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_MODULE_BY_NAME]


__all__ = ["InputError", "ParityError", "RepmafError", "RuntimeUnavailableError"]
