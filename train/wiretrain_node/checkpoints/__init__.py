"""Copies job_checkpoint_dir among the trainers of an attempt.

Each trainer has a `replica`. The first also runs the snapshot `coordinator`, which tells all replicas what to
do. It follows the `rules`, which ask `layouts` which files make up one save and `doubts` whether a save is
whole. None of these does I/O, so the simulation runs them as they are. `disk`, `intact` and `mirror` do it
for them, and `intake` brings in a checkpoint from outside. All but `handover` run as the workers' user.
"""
