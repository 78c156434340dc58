"""A prompted chat model writes a run's first pseudo pairs. docs/teacher.md explains how."""
