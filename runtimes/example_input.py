"""Image preprocessing as a manifest specifies it. Copy this file with any of the examples."""

import numpy as np
from PIL import Image, ImageOps

RESIZE_FUNCTIONS = {"stretch": Image.Image.resize, "pad": ImageOps.pad, "crop": ImageOps.fit}


def load_image(path, manifest):
    """Return the image at `path` in RGB, upright and resized. OpenCV and many cameras use BGR."""
    preprocessing = manifest["input"]["preprocessing"]
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    method = Image.Resampling[preprocessing["interpolation"].removeprefix("pillow-").upper()]
    height, width = preprocessing["size"]
    # A timm model's image is resized to a larger size, and then center-cropped.
    crop_fraction = preprocessing.get("crop_share") or 1
    size = [int(side / crop_fraction) for side in (width, height)]
    image = RESIZE_FUNCTIONS[preprocessing["resize"]](image, size, method)
    left = round((size[0] - width) / 2)
    top = round((size[1] - height) / 2)
    return image.crop((left, top, left + width, top + height))


def load_batch(path, manifest, channels_last=False):
    """Return the image at `path` as a batch of one: uint8 NHWC, or normalized float32."""
    batch = np.array(load_image(path, manifest))[None]
    if manifest["input"]["kind"] == "image":
        return batch
    preprocessing = manifest["input"]["preprocessing"]
    batch = ((batch / 255 - preprocessing["mean"]) / preprocessing["std"]).astype(np.float32)
    return batch if channels_last else batch.transpose(0, 3, 1, 2).copy()
