"""`dist-specdec bench`: timing drafters against plain decoding.

`sweep.py` runs the trials, `report.py` summarises them, and `display.py` shows the summary.
"""
