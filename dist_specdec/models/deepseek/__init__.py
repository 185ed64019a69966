"""DeepSeek-V3 and V3.2."""
