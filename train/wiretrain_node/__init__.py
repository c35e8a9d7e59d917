"""What wiretrain runs in a node: the supervisor and the programs that it starts.

Standard library only, except for torch in the patches that `startup` loads into a script.
"""
