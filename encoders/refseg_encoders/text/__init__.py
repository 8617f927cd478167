"""Text encoders and sentence preprocessing."""
