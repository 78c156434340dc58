"""Sheets that people fill in: ratings, and contexts for a new test set."""
