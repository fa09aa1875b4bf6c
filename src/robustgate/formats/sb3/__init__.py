"""Stable-Baselines3 and sb3-contrib, alone or in the RL Zoo's layout."""
