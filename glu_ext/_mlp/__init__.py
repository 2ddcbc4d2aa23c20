"""The layer behind `gated_mlp`: its products, passes, operators and autograd nodes."""
