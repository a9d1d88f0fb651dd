"""Interleaved timing, its statistics and the machine description."""
