"""Claims of Isabelle proofs, checked by Isabelle or, for arithmetic, by Z3."""
