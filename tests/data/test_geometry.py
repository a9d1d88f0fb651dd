import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from task_support import build_source

SIDES = st.integers(24, 120)
MODES = [
    {"resize": resize, "crop_share": crop_share}
    for resize in ("stretch", "pad", "crop")
    for crop_share in (None, 0.8, 1.25)
]


@pytest.mark.parametrize("mode", MODES, ids=str)
@settings(max_examples=15)
@given(size=st.tuples(SIDES, SIDES), input_size=st.tuples(SIDES, SIDES))
def test_map_boxes_inverts_resize_image(mode, size, input_size):
    """Each source pixel stores its coordinates, which the resizing moves to the input."""
    source = build_source(size, input_size, **mode)
    y, x = np.indices(size)
    image = Image.fromarray(np.dstack([2 * x + 1, 2 * y + 1, 0 * x + 255]).astype(np.uint8))
    pixels = source.preprocessing.resize_image(image)
    rows, columns = np.nonzero(pixels[..., 2] == 255)
    actual = source.map_boxes(np.stack([columns, rows] * 2, axis=1) + 0.5)[:, :2]
    errors = actual - pixels[rows, columns, :2] / 2
    assert np.abs(errors).max() < 1
    assert np.abs(errors.mean(0)).max() < 0.3  # Rounding to 8 bits has a bias of up to 0.25.

    left, top, width, height = source.preprocessing.locate_image(size)
    y, x = np.indices(input_size) + 0.5
    is_inside = (x > left) & (x < left + width) & (y > top) & (y < top + height)
    assert (is_inside == (pixels[..., 2] == 255)).all()


def test_locate_image_accounts_for_limited_aspect_ratio():
    source = build_source((4, 1000), (8, 8), resize="crop", crop_share=1)
    assert source.map_boxes(np.array([[0, 0, 8, 8]])).tolist() == [[498, 0, 502, 4]]


def test_map_plane_fills_cropped_pixels_and_omits_padding():
    plane = np.arange(16, dtype=np.int32).reshape(4, 4)
    cropped = build_source((4, 8), (4, 4), resize="crop").map_plane(plane, -1)
    assert (cropped == np.pad(plane, ((0, 0), (2, 2)), constant_values=-1)).all()
    padded = build_source((4, 8), (8, 8), resize="pad").map_plane(plane, -1)
    assert (padded == plane[1:3].repeat(2, 0).repeat(2, 1)).all()
