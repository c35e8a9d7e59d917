"""Files that go to the hosts or come back from them: the supervisor, the code and the results."""
