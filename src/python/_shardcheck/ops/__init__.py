"""The op sweep: samples from PyTorch's op database, and one call on DTensors against plain tensors."""
