"""The steps of experiments/voices.py. Its messages are model-written, and nothing was tuned on them."""
