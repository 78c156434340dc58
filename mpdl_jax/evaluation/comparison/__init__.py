"""Several systems in one table, each tested against the first."""
