"""The queue of launches, which the nodes hold and advance by themselves."""
