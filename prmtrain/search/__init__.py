"""Letting a PRM steer a policy. A method grows one problem's tree; `batch.py` advances many together."""
