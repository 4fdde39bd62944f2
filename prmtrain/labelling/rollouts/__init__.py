"""Monte-Carlo labels: a step is as good as the chance that a policy gets from it to the gold answer."""
