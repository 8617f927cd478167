"""Grounding: selects the tracklets of a scene that a prompt refers to, and makes queries."""
