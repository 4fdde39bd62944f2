"""Hyperparameter search: each trial is an ordinary `prmtrain train` process."""
