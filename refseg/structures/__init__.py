"""The values that pass between stages: prompts, queries, masks, tracks and audio."""
