"""M2M-100 and NLLB."""
