"""Copies job_checkpoint_dir among the trainers of an attempt.

Each trainer has a `replica`, and the first also runs the `conductor`, which tells all replicas what to do by
the `rules`. Those three do no I/O, so the simulation runs them as they are.
`disk` and `server` do the I/O for them.
"""
