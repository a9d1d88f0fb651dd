"""Tasks, metrics, the evaluator and the accuracy gate."""
