"""Models of finite Markov decision processes, and their validation."""
