"""Steps of formal-logic proofs in FLD's notation, checked by Z3."""
