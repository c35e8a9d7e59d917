"""What wiretrain runs in a node: the supervisor and the programs that it starts.

It runs in the user's image, on Python 3.9 or later, with only the standard library.
`patches` alone uses torch.
"""
