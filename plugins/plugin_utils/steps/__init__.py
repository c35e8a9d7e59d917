"""The steps of the plan action. Each feeds what a run has learnt to the planner and returns its orders."""
