import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import repmaf
from repmaf.models.network import build_meta_network
from repmaf.models.spec import get_named_spec
from repmaf.training.model_selection import count_multiplications, select_model_spec

CIFAR10 = {
    "image_count": 47_500,
    "input_size": (32, 32),
    "class_count": 10,
    "device": torch.device("cpu"),
    "worker_count": 2,
    "minutes": None,
}


def select_spec(**changes):
    return select_model_spec(**CIFAR10 | changes)


def measure_multiplications(spec, input_size=(32, 32)):
    with FlopCounterMode(display=False) as counter:
        logits = build_meta_network(spec).eval()(torch.empty(1, 3, *input_size, device="meta"))
    assert logits.shape == (1, spec.classes)
    return counter.get_total_flops() // 2


def test_cpu_default_has_12x_fewer_multiplications_than_repmaf_v2():
    full_count = measure_multiplications(get_named_spec("repmaf-v2"))
    assert 12 * measure_multiplications(select_spec()) < full_count


def test_cpu_default_does_not_depend_on_thread_count():
    assert select_spec(worker_count=1) == select_spec(worker_count=64)


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ({"minutes": 5}, {}),
        ({}, {"minutes": 600}),
        ({"minutes": 20}, {"minutes": 20, "worker_count": 32}),
        ({}, {"device": torch.device("cuda"), "worker_count": 1}),
        ({"image_count": 200}, {}),
        ({"image_count": 1_000_000}, {}),
        ({"image_count": 5000, "minutes": 600}, {"minutes": 600}),
        ({}, {"class_count": 500}),
    ],
)
def test_selected_width_scales_with_data_device_and_time(smaller, larger):
    assert sum(select_spec(**smaller).widths) < sum(select_spec(**larger).widths)


@pytest.mark.parametrize("input_size", [(32, 32), (128, 128), (224, 224), (512, 256)])
def test_count_multiplications_matches_flop_counter(input_size):
    spec = select_spec(input_size=input_size)
    assert count_multiplications(spec, input_size) == measure_multiplications(spec, input_size)


@pytest.mark.parametrize("input_size", [(4, 4), (4, 2048), (9, 300), (57, 57), (2048, 2048)])
def test_selected_network_accepts_extreme_input_sizes(input_size):
    assert measure_multiplications(select_spec(input_size=input_size), input_size) > 0


def test_train_prints_selected_model_and_resumes_it_under_another_limit(
    cli, color_dataset, tmp_path
):
    command = "train", "--data", color_dataset, "--out", tmp_path, "--resume", "--epochs"
    first = cli(*command, 3)
    spec = repmaf.load_checkpoint(tmp_path / "last.pth").model.spec
    assert f"widths {','.join(map(str, spec.widths))}" in first.err
    assert "Model: vgg" in first.err
    assert "was selected for" in first.err
    assert "top-1 100.00%" in cli(*command, 6, "--minutes", 600).out
    assert repmaf.load_checkpoint(tmp_path / "last.pth").model.spec == spec


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "repvgg"}, get_named_spec("repvgg", 3)),
        ({"recipe": "paper"}, get_named_spec("repmaf-v2", 3)),
        ({"depths": (1, 1, 1, 1)}, get_named_spec("repmaf-v2", 3, depths=(1, 1, 1, 1))),
    ],
)
def test_train_optimizes_the_requested_model(
    color_dataset, tmp_path, monkeypatch, options, expected
):
    specs = []

    def record_spec(model, *_):
        specs.append(model.spec)
        raise TimeoutError

    monkeypatch.setattr("repmaf.training.trainer.build_classification_step", record_spec)
    with pytest.raises(TimeoutError):
        repmaf.train(color_dataset, tmp_path, epochs=1000, **options)
    assert specs == [expected]
