"""Deciding whether a solution is right: grading its answer, or running its tests."""
