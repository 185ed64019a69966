"""DFlash: a block of drafts from one pass over the target's hidden states."""
