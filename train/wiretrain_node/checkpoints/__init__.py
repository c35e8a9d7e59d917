"""Makes job_checkpoint_dir act as one disk that the trainers of an attempt share.

On each trainer, the `watcher` learns from the workers when its folder is between two saves, and notes each
such cut in the `journal`. The first trainer also runs the snapshot `coordinator`. By the `rules` it joins
the nodes' cuts of one step into a snapshot, which each `replica` then keeps. Where steps prove nothing, it
consults `doubts` and `layouts`. The `reader` brings a script the files that it asks for in the meantime.

None of these does I/O, so the simulation runs them as they are. `disk`, `intact` and `mirror` do it for them,
and `intake` brings in a checkpoint from outside. All but `handover` run as the workers' user.
"""
