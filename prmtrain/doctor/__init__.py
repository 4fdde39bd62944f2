"""`prmtrain doctor`: what a long run depends on, tried in about a minute."""
