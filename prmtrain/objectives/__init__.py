"""The losses, one in each file and named after it. `base.py` says how to write another."""
