"""The gate behind `gated`: its checks, back ends, operators and autograd node."""
