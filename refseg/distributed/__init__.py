"""Multi-process execution, for batches, evaluation and training."""
