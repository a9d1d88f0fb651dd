"""Classifier training: recipes, data loading, the training step and the training loop."""
