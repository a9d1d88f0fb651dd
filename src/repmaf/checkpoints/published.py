"""Checkpoints of the paper's published code: bare state dicts, whose architecture is inferred.

A loaded network reproduces the forward pass of its training code, which for several experiment IDs
differs from the paper's Table 3. docs/checkpoints.md lists them.
"""

import re
from collections import Counter
from typing import Literal

from repmaf.checkpoints.state_dicts import (
    BATCH_COUNT_KEY,
    StateDict,
    load_network,
    read_batch_count,
)
from repmaf.errors import InputError, require_choice
from repmaf.models.network import Network
from repmaf.models.spec import ALL_ARCHITECTURES, PUBLISHED_ARCHITECTURES, Architecture, ModelSpec

# The module that runs twice per training step, which doubles the batch counts of its BNs.
RepeatedModule = Literal["none", "stem", "first unit"]

# Substitutions from repmaf's keys to the published keys, applied in order.
_KEY_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^stem\.unit", "block0"),
        (r"^stage", "block"),
        (r"^head\.linear", "fc.3"),
        (r"\.squeeze\.conv", ".fusion.squeeze.0"),
        (r"\.squeeze\.bn", ".fusion.squeeze.1"),
        (r"\.select_first", ".fusion.excite1.0"),
        (r"\.select_second", ".fusion.excite2.0"),
        (r"\.attention\.gate", ".att.fc"),
        (r"\.(first|second|unit)\.(weight|bias)$", r".\1.br_rep.\2"),
        (r"\.unit\.(conv|bn)\.", r".vgg.\1."),
        (r"\.unit\.", "."),
        (r"\.first\.", ".br1."),
        (r"\.second\.", ".br2."),
        (r"\.dense\.", ".br_3x3."),
        (r"\.point\.", ".br_1x1."),
        (r"\.identity\.", ".br_idt."),
    )
]
_KERNEL_KEY = re.compile(
    r"block(\d+)\.(\d+)\.(?:br[12]\.)?(?:vgg\.conv|br_3x3\.conv|br_rep)\.weight"
)


def to_published_key(key: str) -> str:
    """Convert a state-dict `key` of a `Network` to the published code's key."""
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        key = pattern.sub(replacement, key)
    return key


def load_published_network(weights: StateDict, arch: str | None) -> Network:
    """Build a network from published `weights`. `arch` selects among matching architectures."""
    spec = _infer_spec(weights, _infer_architecture(weights, arch))
    if spec.architecture.shared_unit:
        weights = {key: value for key, value in weights.items() if ".br2." not in key}
    return load_network(spec, weights, to_published_key)


def _infer_spec(weights: StateDict, architecture: Architecture) -> ModelSpec:
    widths: dict[int, int] = {}
    depths: dict[int, int] = {}
    for key in weights:
        if match := _KERNEL_KEY.fullmatch(key):
            stage = int(match[1])
            widths.setdefault(stage, _get_output_channels(weights, key))
            depths[stage] = max(depths.get(stage, 0), int(match[2]) + 1)
    if not widths:
        raise InputError("missing keys: it has a stem but no 3x3 kernel in any block.")
    fields = {
        "architecture": architecture,
        "classes": _get_output_channels(weights, "fc.3.weight"),
        "stem_width": _get_output_channels(weights, "block0.conv.weight"),
        "widths": [widths[stage] for stage in sorted(widths)],
        "depths": [depths[stage] for stage in sorted(depths)],
        "fused": _has_key_substring(weights, ".br_rep.")
        and not _has_key_substring(weights, ".br_3x3."),
    }
    return ModelSpec.parse(fields, "model")


def _infer_architecture(weights: StateDict, arch: str | None) -> Architecture:
    block = _infer_block_type(weights)
    attention = _infer_attention_type(weights)
    repeated_module = _infer_repeated_module(weights)

    def matches_weights(candidate: Architecture) -> bool:
        structure = candidate.block, candidate.attention, candidate.unit, candidate.heads
        has_same_keys = structure == (block, attention, "repvgg", "one")
        return has_same_keys and repeated_module in (None, _get_repeated_module(candidate))

    candidates = {name: x for name, x in PUBLISHED_ARCHITECTURES.items() if matches_weights(x)}
    if not candidates:
        raise InputError(f"no published model has {block} blocks with {attention} attention.")
    names = ", ".join(candidates)
    if arch is not None:
        require_choice("--arch", arch, ALL_ARCHITECTURES)
        if not matches_weights(ALL_ARCHITECTURES[arch]):
            raise InputError(f"it is not a {arch}. Its weights match: {names}.")
        return ALL_ARCHITECTURES[arch]
    if len(set(candidates.values())) > 1:
        raise InputError(
            "its weights don't determine the scales that it was trained at. "
            f"Pass --arch with one of: {names}."
        )
    return next(iter(candidates.values()))


def _infer_block_type(weights: StateDict) -> str:
    for substring, block in ((".fusion.", "repmaf"), (".vgg.", "vgg"), (".br1.", "birepvgg")):
        if _has_key_substring(weights, substring):
            return block
    return "repvgg"


def _infer_attention_type(weights: StateDict) -> str:
    if _has_key_substring(weights, ".fusion."):
        # V2's select layers read two squeezed vectors. A majority vote tolerates a missing key.
        votes = Counter(
            "maf-v2" if value.shape[1:2] != squeeze.shape[:1] else "maf-v1"
            for key, value in weights.items()
            if key.endswith("excite1.0.weight")
            and (squeeze := weights.get(key.replace("excite1", "squeeze"))) is not None
        )
        return max(votes, key=votes.__getitem__, default="maf-v1")
    if _has_key_substring(weights, ".att.fc.2."):
        return "se"
    return "se1" if _has_key_substring(weights, ".att.") else "none"


def _get_repeated_module(architecture: Architecture) -> RepeatedModule:
    if architecture.shared_unit:
        return "first unit"
    return "stem" if architecture.coarse and architecture.stem_pool == 4 else "none"


def _infer_repeated_module(weights: StateDict) -> RepeatedModule | None:
    """Return the repeated module, or None if the BNs' batch counts are missing or inconsistent."""

    def collect_batch_counts(substring: str) -> set[int | None]:
        keys = (key for key in weights if key.endswith(BATCH_COUNT_KEY) and substring in key)
        return {read_batch_count(weights[key]) for key in keys}

    stem_count = read_batch_count(weights.get(f"block0.bn.{BATCH_COUNT_KEY}"))
    if not stem_count:
        return None
    first_counts = collect_batch_counts(".br1.")
    second_counts = collect_batch_counts(".br2.")
    squeeze_counts = collect_batch_counts(".fusion.")
    block_counts = first_counts | second_counts | squeeze_counts
    if block_counts == {stem_count}:
        return "none"
    if squeeze_counts and block_counts == {stem_count / 2}:
        return "stem"
    if first_counts == {2 * stem_count} and second_counts == {0}:
        return "first unit"
    return None


def _has_key_substring(weights: StateDict, substring: str) -> bool:
    return any(substring in key for key in weights)


def _get_output_channels(weights: StateDict, key: str) -> int:
    if key not in weights:
        raise InputError(f"missing keys: {key}.")
    return weights[key].shape[0] if weights[key].ndim else 0
