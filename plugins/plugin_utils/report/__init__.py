"""Findings and metrics as text and pictures."""
