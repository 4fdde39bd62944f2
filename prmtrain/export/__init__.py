"""A PRM as a model that needs only transformers."""
