"""The paper: its mappings, terms and Algorithm 1."""
