"""GLM-4.5 and its successors."""
