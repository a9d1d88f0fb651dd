"""Structured pruning of a network, and accuracy recovery by knowledge distillation."""
