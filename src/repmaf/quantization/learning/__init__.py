"""Accuracy recovery by gradient descent. Only `resume_file` imports without PyTorch."""
