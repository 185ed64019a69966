"""The file formats of quantized weights."""
