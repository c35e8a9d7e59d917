"""One run of a playbook: the record of what it has learnt, and the steps of the plan action.

Each step feeds the record to the planner, and returns the orders for the tasks that follow it.
"""
