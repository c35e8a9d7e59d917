"""Programs that the supervisor starts as the workers' user, so that a job's files cannot trick root."""
