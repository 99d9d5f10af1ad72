"""From a Python call to a graph."""
