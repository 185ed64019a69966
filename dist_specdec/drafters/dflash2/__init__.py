"""DFlash 2: a DFlash block with convolutions, whose candidates a selector ranks in turn."""
