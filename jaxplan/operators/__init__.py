"""Operators that every planner shares: backups, choices, linear solves and batching."""
