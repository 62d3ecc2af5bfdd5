"""What headers cannot tell: which tensors are linear layers, and which of them engines fuse."""
