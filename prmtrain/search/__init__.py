"""Search: a PRM steers a policy towards a solution.

`problems.py` reads the problems. A method of `methods.py` grows one problem's tree, and `batch.py`
advances many together. `run.py` ties these together, and makes a row of each finished search.
"""
