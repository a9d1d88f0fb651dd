import json


def test_inspect_describes_checkpoint_and_artifact(cli, checkpoint, lowered_onnx):
    assert "1 x 8, 2 x 32" in cli("inspect", checkpoint).out
    assert "winograd4 for 32x12x10" in cli("inspect", lowered_onnx).out
    operators = json.loads(cli("inspect", lowered_onnx, "--json", "-").out)["onnx"]["operators"]
    assert (operators["Conv"], operators["Loop"]) == (1, 1)
