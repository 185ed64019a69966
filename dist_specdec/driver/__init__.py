"""The driver: it decides everything and holds no tensors."""
