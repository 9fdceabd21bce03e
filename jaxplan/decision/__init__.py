"""Rollouts, and planning from one state at decision time."""
