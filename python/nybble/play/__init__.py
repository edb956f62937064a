"""Plays a task's episodes with a model, many at once."""
