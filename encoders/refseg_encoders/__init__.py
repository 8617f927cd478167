"""The built-in encoders, proposers and appearance backbones."""
