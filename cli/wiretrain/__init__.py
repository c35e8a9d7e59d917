"""The wiretrain command."""
