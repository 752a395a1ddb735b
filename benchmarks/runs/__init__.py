"""Carrying out a run or a study, and the folder that it leaves."""
