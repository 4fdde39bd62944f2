"""Step labels without people. `runner` is what the labellers share."""
