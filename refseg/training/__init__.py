"""Trains a text, speech or sound model: `refseg train`."""
