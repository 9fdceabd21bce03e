"""How often a choice made from noisy estimates is wrong."""
