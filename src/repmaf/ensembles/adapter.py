"""The model adapter of a path ensemble."""

from typing import Any

from torch import Tensor, nn

from repmaf.ensembles.model import Ensemble
from repmaf.ensembles.spec import EnsembleSpec
from repmaf.models import timm_models
from repmaf.models.adapter import ModelAdapter
from repmaf.models.external import ExternalModel
from repmaf.models.external_spec import ExternalModelSpec
from repmaf.models.seeding import use_seed


class EnsembleModel(ExternalModel):
    """A timm vision transformer in path-ensemble form."""

    module: Ensemble

    def forward(self, *inputs: Tensor) -> Tensor | list[Tensor]:
        """Return the logits or, in training mode, a list of the logits and distillation losses."""
        outputs = self.trace_outputs(*inputs)
        return outputs if self.training else outputs[0]

    def build_stock_form(self) -> ModelAdapter:
        equals_backbone = self.module.spec.is_plain_sum and not self.module.spec.no_shortcuts
        return self._wrap_module(self.module.backbone if equals_backbone else self.module)

    def get_readout_keys(self) -> list[str]:
        return self.get_head_keys() + [f"module.scales.{name}" for name in self.module.scales]

    def get_stored_spec(self) -> dict[str, Any]:
        return super().get_stored_spec() | {"ensemble": self.module.spec}

    def _build_timm_module(self, spec: ExternalModelSpec, seed: int) -> nn.Module:
        return build_ensemble(spec, self.module.spec, seed)

    def _get_timm_prefix(self) -> str:
        return "module.backbone."


def build_ensemble(backbone_spec: ExternalModelSpec, spec: EnsembleSpec, seed: int = 0) -> Ensemble:
    """Build an ensemble of the timm model of `backbone_spec`, with seeded, untrained weights."""
    with use_seed(seed):
        return Ensemble(timm_models.create_model(backbone_spec), spec)
