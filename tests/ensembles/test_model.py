"""The training form compared with timm, and the deploy form with the training form."""

import copy

import pytest
import timm
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import repmaf
from repmaf.ensembles.model import Ensemble
from repmaf.ensembles.spec import EnsembleSpec
from support import TINY_SWIN, TINY_VIT

BACKBONES = {
    "vit": ("vit_tiny_patch16_224", TINY_VIT),
    "distilled": ("deit_tiny_distilled_patch16_224", TINY_VIT),
    "layer scale": ("deit3_small_patch16_224", TINY_VIT | {"init_values": 0.5, "qk_norm": True}),
    "pooled": ("vit_tiny_patch16_224", TINY_VIT | {"global_pool": "avg"}),
    "swin": ("swin_tiny_patch4_window7_224", TINY_SWIN | {"img_size": (40, 32)}),
}
DEPTH = 4


def perturb_parameters(model):
    """Add noise to every parameter, since default norm weights and biases would hide errors."""
    generator = torch.Generator().manual_seed(0)
    for values in model.parameters():
        values.data += 0.2 * torch.randn(values.shape, generator=generator)
    return model.double().eval()


def build_backbone(kind):
    torch.manual_seed(0)
    name, arguments = BACKBONES[kind]
    model = perturb_parameters(timm.create_model(name, **arguments))
    return model, torch.randn(3, 3, *model.patch_embed.img_size, dtype=torch.float64)


def wrap_backbone(model, **options):
    return Ensemble(copy.deepcopy(model), EnsembleSpec(**options)).double().eval()


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("kind", BACKBONES)
def test_default_ensemble_matches_backbone(kind, split):
    model, x = build_backbone(kind)
    ensemble = wrap_backbone(model, split=split, scale=True)
    assert len(ensemble.compute_paths(x)) == (1 + split) * DEPTH + 1
    torch.testing.assert_close(ensemble(x), model(x), rtol=1e-10, atol=1e-10)


def test_asynchronous_deviation_changes_logits():
    model, x = build_backbone("swin")
    assert (wrap_backbone(model, deviation="asynchronous")(x) - model(x)).abs().max() > 0.05


def test_pruning_removes_path_without_changing_later_paths():
    model, x = build_backbone("vit")
    full = wrap_backbone(model, split=True).compute_paths(x)
    pruned = wrap_backbone(model, prune=(0,), prune_ffn=(2,)).compute_paths(x)
    assert full.keys() - pruned.keys() == {"p0", "ffn2"}
    torch.testing.assert_close(pruned, {name: full[name] for name in pruned})


BLOCK_NUMBERS = st.sets(st.integers(1, DEPTH), max_size=3).map(tuple)


@settings(max_examples=120)
@given(
    kind=st.sampled_from([*BACKBONES, "swin"]),
    asynchronous=st.booleans(),
    split=st.booleans(),
    scale=st.booleans(),
    prune=st.sets(st.integers(0, DEPTH), max_size=4).map(tuple),
    prune_attention=st.just(()) | BLOCK_NUMBERS,
    prune_ffn=st.just(()) | BLOCK_NUMBERS,
    exit=st.none() | st.integers(1, DEPTH),
    mse=st.sampled_from([0, 1]),
)
def test_deploy_form_matches_training_form(kind, asynchronous, **options):
    model, x = build_backbone(kind)
    deviation = "asynchronous" if asynchronous and kind == "swin" else "synchronous"
    try:
        ensemble = perturb_parameters(wrap_backbone(model, deviation=deviation, gap=1, **options))
    except repmaf.InputError:
        assume(False)
    deployed = repmaf.fuse(ensemble)[0]
    torch.testing.assert_close(deployed(x), ensemble(x), rtol=1e-9, atol=1e-9)
    assert not any("projections" in key for key in deployed.state_dict())


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_no_shortcuts_removes_residual_connections(kind):
    model, x = build_backbone(kind)
    ensemble = wrap_backbone(model, no_shortcuts=1)
    first = (model.layers[0] if kind == "swin" else model).blocks[0]
    attention = first._attn if kind == "swin" else first.attn
    first.forward = lambda x: first.mlp(first.norm2(attention(first.norm1(x))))
    for form in (ensemble, repmaf.fuse(ensemble)[0]):
        torch.testing.assert_close(form(x), model(x))


def test_deploy_form_computes_only_head_tokens():
    model, x = build_backbone("vit")
    deployed = repmaf.fuse(wrap_backbone(model, prune=(4,), scale=True, split=True))[0]
    token_counts = []
    for layer in (deployed.backbone.blocks[-1].attn.queries, deployed.backbone.blocks[-1].mlp):
        layer.register_forward_hook(lambda _, inputs, output: token_counts.append(output.shape[1]))
    deployed(x)
    assert (len(deployed.backbone.blocks), token_counts, "ffn3" in deployed.scales) == (
        3,
        [1, 1],
        False,
    )


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_exit_paths_match_truncated_ensemble(kind):
    model, x = build_backbone(kind)
    for block, paths in enumerate(wrap_backbone(model).iterate_exit_paths(x), 1):
        torch.testing.assert_close(paths, wrap_backbone(model, exit=block).compute_paths(x))


@pytest.mark.parametrize("loss", ["kl", "mse"])
@pytest.mark.parametrize("distil", ["paths", "stream"])
def test_distillation_gradients_skip_last_teachers(distil, loss):
    model, x = build_backbone("vit")
    ensemble = wrap_backbone(model, distil=distil, **{loss: 1}).train()
    _, losses = ensemble(x)
    losses.sum().backward()
    gradients = [block.mlp.fc2.weight.grad for block in ensemble.backbone.blocks]
    assert [gradient is not None and bool(gradient.any()) for gradient in gradients] == [
        True,
        True,
        False,
        False,
    ]
    assert (losses.shape, bool((losses > 0).all())) == ((3,), True)


def test_scale_from_initializes_scales_geometrically_up_to_one():
    initial_scales = [
        x[0].item()
        for x in wrap_backbone(
            build_backbone("swin")[0], scale=True, scale_from=1e-4
        ).scales.values()
    ]
    assert initial_scales == pytest.approx([1e-4, 1e-3, 1e-2, 1e-1, 1], rel=1e-5)
