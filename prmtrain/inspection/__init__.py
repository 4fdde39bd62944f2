"""`prmtrain inspect`: what training would make of some data. `measure.py` finds that out, and `text.py` shows it."""
