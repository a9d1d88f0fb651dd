"""The range of peak magnitudes for which a tensor is stored in FP16."""

# FP16 overflows above 65504. The margin is for real images, which may produce larger activations
# than the probes do.
MAX_FP16_MAGNITUDE = 65504 / 8
# Some hardware flushes values below 2**-14 to zero, which would affect much of a smaller tensor.
MIN_FP16_MAGNITUDE = 2.0**-8
