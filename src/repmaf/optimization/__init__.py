"""FP16 conversion, Winograd lowering, micro-batching and the tuner."""
