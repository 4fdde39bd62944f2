"""From bytes to rows: one module for each kind of file. None knows what a row's fields mean."""
