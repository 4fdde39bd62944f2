"""What the logic and Isabelle labellers share from the `z3` extra: a parser of formulas, and the solver."""
