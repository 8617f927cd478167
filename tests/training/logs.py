"""Reads the TensorBoard logs of a training run."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_scalars(output_directory, tag):
    events = EventAccumulator(str(output_directory / "logs")).Reload()
    return [event.value for event in events.Scalars(tag)]
