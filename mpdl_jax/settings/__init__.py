"""The typed config, the presets and the variants, and the one order in which they apply."""
