"""From an open file to rows, with one module for each kind of file. None of them knows what a row's fields mean."""
