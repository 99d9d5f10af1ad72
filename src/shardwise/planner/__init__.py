"""The choice of a layout for every op."""
