"""Ratings for the actions of a PDDL plan, by an optimal planner."""
