"""The scores of replies: their definitions, intervals and trivial baselines."""
