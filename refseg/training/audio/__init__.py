"""Training audio: synthesized speech, sound mixtures and augmentations."""
