"""Training examples from real datasets, and the mixture that samples them."""
