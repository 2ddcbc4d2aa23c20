"""Checks and timings beside plain PyTorch, for ``python -m glu_ext``, the demo and bench/."""
