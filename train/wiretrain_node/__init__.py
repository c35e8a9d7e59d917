"""What wiretrain runs in a node: the supervisor and the programs that it starts. Standard library only."""
