"""What the gate and the MLP share: the extension, back ends and PyTorch's state."""
