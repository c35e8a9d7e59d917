"""The only code on the controller that calls Ansible. `internals` alone touches its private parts."""
