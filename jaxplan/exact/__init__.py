"""Exact planning: dynamic programming with a guaranteed error bound."""
