"""Finds stalls, stragglers and bad hosts, and the failure that caused the others. Pure."""
