"""job_islands inside a script that knows nothing of it."""
