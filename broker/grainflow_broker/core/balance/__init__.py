"""Decides which worker should run which grains. It returns decisions, and moves no grain."""
