"""The long run: the best average reward, and where a policy spends its time."""
