"""Training on real images with referring expressions, batched on the device."""
