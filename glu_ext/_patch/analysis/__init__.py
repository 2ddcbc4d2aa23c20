"""Finds the statements that are a gate or an MLP, and what they take for granted."""
