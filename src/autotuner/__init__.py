"""Compiles, checks and times what a plan asks for, and keeps the results in a registry."""
