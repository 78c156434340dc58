"""Continuous batching over one shared KV cache, for the server and for a prompted model."""
