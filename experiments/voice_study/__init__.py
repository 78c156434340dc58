"""The steps of experiments/voices.py. Its messages are model-written, and no run trains on them."""
