"""What ansible-doc shows of a module is what the module and its action take."""

from importlib import import_module
from pathlib import Path

import pytest
import yaml

from ansible_collections.wiretrain.fleet.plugins.doc_fragments.common import ModuleDocFragment
from ansible_collections.wiretrain.fleet.plugins.module_utils.host.module import COMMON_OPTIONS

PLUGINS = Path(__file__).parents[2] / "plugins"
PACKAGE = "ansible_collections.wiretrain.fleet.plugins"
MODULES = {
    path.stem: import_module(f"{PACKAGE}.modules.{path.stem}") for path in PLUGINS.glob("modules/*.py")
}
ACTIONS = {
    path.stem: import_module(f"{PACKAGE}.action.{path.stem}").ActionModule
    for path in PLUGINS.glob("action/*.py")
}
# An action uses these itself, and does not pass them on to its module.
FOR_THE_ACTION = {"facts": {"ask"}, "job": {"source", "launch"}, "node": {"image_digest"}}
# Its action sets these for the module, and takes them from no task.
FOR_THE_MODULE = {"dataset": {"checksum"}}


def without(key, options):
    return {name: {k: v for k, v in option.items() if k != key} for name, option in options.items()}


def documented(source):
    return without("description", yaml.safe_load(source.DOCUMENTATION)["options"])


def test_the_shared_options_are_documented():
    assert documented(ModuleDocFragment) == without("no_log", COMMON_OPTIONS)


@pytest.mark.parametrize("name", sorted(name for name in MODULES if hasattr(MODULES[name], "run_module")))
def test_a_module_takes_the_options_that_it_documents(name):
    options = documented(MODULES[name])
    for option in FOR_THE_ACTION.get(name, ()):
        del options[option]
    if name == "dataset":
        options["state"]["choices"].remove("uploaded")  # The action does this on the controller.

    assert options == without("no_log", MODULES[name].OPTIONS)


@pytest.mark.parametrize("name", sorted(ACTIONS))
def test_an_action_takes_the_options_that_it_documents_or_leaves_the_check_to_its_module(name):
    if taken := ACTIONS[name]._VALID_ARGS:
        assert taken - {"name"} == documented(MODULES[name]).keys() - FOR_THE_MODULE.get(name, set())
    else:
        assert hasattr(MODULES[name], "run_module")
