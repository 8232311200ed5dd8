"""A run's scores by folder, scanner, month or a column of a table."""
