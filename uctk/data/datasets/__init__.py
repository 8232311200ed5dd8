"""A folder as a data set: its inputs, their masks and their patients."""
