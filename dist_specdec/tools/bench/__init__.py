"""`dist-specdec bench`: timing drafters against plain decoding.

`sweep.py` runs the trials, `report.py` summarises them, and `winner.py` picks the fastest arm.
`pairing.py` tells a difference from noise. `display.py` prints it all, and `plot.py` draws it.
"""
