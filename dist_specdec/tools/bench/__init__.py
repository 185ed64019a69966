"""`dist-specdec bench`: timing drafters against plain decoding."""
