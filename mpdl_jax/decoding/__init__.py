"""Compiled decoding with a KV cache. Knows nothing of text."""
