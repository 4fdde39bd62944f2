"""From files and Hub data sets to traces, and from traces to packs. Start with `read.py`, and then `pipeline.py`."""
