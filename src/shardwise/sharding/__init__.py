"""Layouts, and the rules that say how each op may be divided."""
