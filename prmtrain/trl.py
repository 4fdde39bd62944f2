"""`PRMConfig` and `PRMTrainer`, for scripts that were written against TRL's."""
