"""report.html, with its verdict, examples and plots."""
