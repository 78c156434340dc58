"""Benchmarks, ablations and baselines that are not settings of MPDL."""
