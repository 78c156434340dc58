"""The compiled token loop. It knows no model."""
