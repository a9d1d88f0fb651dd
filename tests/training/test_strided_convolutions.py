import pytest
import torch
from torch import nn

import repmaf
from repmaf.utils.strided_convolutions import SubsamplingMode, has_affected_convolution
from support import write_color_dataset


def test_subsampling_mode_preserves_outputs_and_removes_stride():
    layer, x = nn.Conv2d(3, 8, 1, (2, 3)), torch.randn(2, 3, 9, 11, requires_grad=True)
    with SubsamplingMode():
        actual = layer(x)
    assert actual.grad_fn._saved_stride == (1, 1)
    torch.testing.assert_close(actual, layer(x))
    assert has_affected_convolution(layer)
    assert not has_affected_convolution(nn.Conv2d(32, 8, 1, 2))


@pytest.mark.slow
def test_train_runs_mobileone_in_subsampling_mode(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(
        "repmaf.training.hardware.SubsamplingMode", lambda: modes.append(1) or SubsamplingMode()
    )
    data = write_color_dataset(tmp_path / "data", each=6)
    options = {
        "model": "timm:mobileone_s1",
        "model_args": {"pretrained": False},
    }
    repmaf.train(data, tmp_path / "run", epochs=1, input_size=(32, 32), **options)
    assert modes
