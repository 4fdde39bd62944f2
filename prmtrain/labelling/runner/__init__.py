"""Runs any labeller: in parallel, under a time limit for each item, and so that a killed run continues."""

from prmtrain.labelling.runner.contract import Item, Labeller, Result, require
from prmtrain.labelling.runner.run import RunOptions, run_labeller

__all__ = ["Item", "Labeller", "Result", "RunOptions", "require", "run_labeller"]
