---
argument_specs:
  main:
    short_description: Send a dataset to all trainers
    description:
      - It goes to one trainer, and from there over the mesh to the others.
      - It runs on a provisioned fleet, after the survey that each playbook begins with.
    options:
      push_src:
        type: str
        description: A folder on the controller, of any size. C(/job/data/NAME) on each trainer is made equal to it.
      push_name:
        type: str
        description: That C(NAME). By default the folder's own.
      push_include:
        type: list
        elements: str
        default: []
        description: Private files, such as C(.git), to send all the same, as C(.gitignore) patterns.
      push_replace:
        type: bool
        default: false
        description: Replace a dataset of this name that has come from another folder.
      push_quick:
        type: bool
        default: false
        description: Trust a file that has the right size and time, and do not read it to compare its checksum.
