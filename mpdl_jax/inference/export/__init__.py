"""One mapping of a run, as a plain model for other programs."""
