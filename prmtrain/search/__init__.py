"""Search: a PRM steers a policy towards a solution.

`read.py` reads the problems of `problems.py`. A method of `methods.py` grows one problem's tree, and `batch.py`
advances many together. `results.py` makes a row of each finished search, and `run.py` ties these together.
"""
