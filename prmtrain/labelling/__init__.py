"""Making step labels without people. `base.py` says what a labeller is, and `runner.py` runs one.

Each labeller is a file here, or the `labeller.py` of a folder. `prmtrain --help` imports all of those, so they import
solvers and models only when they need them. `selection.py` picks the samples that are worth labelling.
"""
