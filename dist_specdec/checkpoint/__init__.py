"""A checkpoint's files: finding them, checking their tensors and reading slices of them."""
