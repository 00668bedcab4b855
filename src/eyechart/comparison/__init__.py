"""Paired comparison of runs on the questions that they share."""
