import pytest
from quantization.mobile_network import export_mobile_network


@pytest.fixture(scope="session")
def mobile_onnx(split_dataset, tmp_path_factory):
    """A `MobileNetwork` that takes uint8 pixels."""
    path = tmp_path_factory.mktemp("mobile") / "mobile.onnx"
    return export_mobile_network(split_dataset, path, input="image")
