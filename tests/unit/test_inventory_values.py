from dataclasses import fields
from types import NoneType, UnionType
from typing import Union, get_args, get_origin, get_type_hints

import pytest

from ansible_collections.wiretrain.fleet.plugins.plugin_utils.adapter import variables
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner.settings import PARSERS, Settings

from . import factories


def complaints(**given):
    found = []
    variables.settings_from(given, found.append)
    return found


def test_each_documented_variable_is_a_setting_and_null_means_its_default():
    assert variables.options().keys() == {field.name for field in fields(Settings)}
    assert factories.settings(**dict.fromkeys(variables.options())) == factories.settings()


@pytest.mark.parametrize("setting", fields(Settings), ids=lambda setting: setting.name)
def test_a_setting_agrees_with_its_argument_spec(setting):
    option, declared = variables.options()[setting.name], get_type_hints(Settings)[setting.name]
    kinds = get_args(declared) if get_origin(declared) in (Union, UnionType) else [declared]
    classes = tuple(get_origin(kind) or kind for kind in kinds)

    assert isinstance(variables.parse(setting.name, None), classes)
    assert setting.repr != variables.is_secret(setting.name)
    if setting.name not in PARSERS:
        assert classes[0].__name__ == option["type"]
        assert (NoneType in classes) == ("default" not in option)
    if "choices" in option:
        assert not any(complaints(**{setting.name: choice}) for choice in option["choices"])
        assert complaints(**{setting.name: "another"})


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("mesh_port", " 4000 ", 4000),
        ("mesh_port", "", 51820),
        ("mesh_mtu", 1280, 1280),
        ("mesh_mtu", "AUTO", None),
        ("mesh_endpoint", "[2001:DB8:0::1]:4000", ("2001:db8::1", 4000, None)),
        ("mesh_endpoint", "2001:db8::1", ("2001:db8::1", None, None)),
        ("mesh_remove", "a, b,", ["a", "b"]),
        ("node_gpus", "All", None),
        ("node_gpus", 0, 0),
        ("node_gpu_devices", 0, ["0"]),
        ("node_image_source", "Controller", "controller"),
        ("node_packages", "git libgl1, rsync", ["git", "libgl1", "rsync"]),
        ("node_recreate", "False", False),
        ("node_shm_size", "1.5 GiB", 3 << 29),
        ("node_user", 1000, "1000:1000"),
        ("node_volumes", "/mnt/a b:/data/:ro", ["/mnt/a b:/data:ro"]),
        ("job_wait", "no", False),
        ("job_args", "--a 'b c' $HOME #d", ["--a", "b c", "$HOME", "#d"]),
        ("job_args", ["--steps", 10, " ", ""], ["--steps", "10", " ", ""]),
        ("job_args", "'[1, 2]'", ["[1, 2]"]),
        ("job_env", {"A": 1, "B": " x\n"}, {"A": "1", "B": " x\n"}),
        ("job_torchrun_args", "--monitor_interval 1", ["--monitor_interval", "1"]),
    ],
)
def test_spellings(name, written, meant):
    assert getattr(factories.settings(**{name: written}), name) == meant


@pytest.mark.parametrize(
    ("name", "written", "advice"),
    [
        ("mesh_port", True, "a whole number"),
        ("mesh_port", "51,820", "a whole number"),
        ("mesh_subnet", "10.100.10.1/24", "an IPv4 range"),
        ("mesh_subnet", "127.0.0.0/24", "an ordinary range"),
        ("mesh_address", "10.100.10.1/24", "without a prefix length"),
        ("mesh_endpoint", "10.0.0.256", "`host:port`"),
        ("mesh_name", "../etc", "letters, digits"),
        ("mesh_remove", "[a, b]", "only looks like a list"),
        ("node_gpus", -1, "or `all`"),
        ("node_packages", "git; reboot", "package names"),
        ("node_shm_size", 16, "such as 512m"),
        ("node_user", "0:0", "Choose another uid"),
        ("node_volumes", "/data:/job/output", "which is wiretrain's"),
        ("job_name", 1.10, "Put it in quotes"),
        ("job_wait", "maybe", "true or false"),
        ("job_args", '["--steps", "10"]', "only looks like a list"),
        ("job_args", "--title 'open", "no closing quotation"),
        ("job_args", ["--resume", True], "item 2 as bool"),
        ("job_env", {"MASTER_ADDR": "a"}, "which wiretrain sets"),
        ("job_env", {"A": "\0"}, "NUL byte"),
        ("job_torchrun_args", "--nproc=2", "which wiretrain sets"),
        ("job_compression", "fp8", "`none` or `fp16`"),
        ("job_powersgd_start", 1, "at least 2"),
        ("node_wireguard_go", "latest", "`auto`, `image` or a URL"),
        ("node_wireguard_go_sha256", "abc", "64 hexadecimal digits"),
        ("node_sysctls", {"vm.swappiness": 1}, "begin with net."),
        ("node_sysctls", {"net.ipv4.ip_forward": 0}, "which wiretrain needs"),
        ("mesh_relay", "sometimes", "true, false or `auto`"),
        ("job_checkpoint_dir", ".", "holds the code"),
        ("job_rdzv_conf", {"read_timeout": "1,is_host=1"}, "comma"),
        ("doctor_parameters", "large", "a count"),
    ],
)
def test_mistakes(name, written, advice):
    [complaint] = complaints(**{name: written})

    assert complaint.startswith(name)
    assert advice in complaint


def test_future_variables_may_ask_for_nothing():
    assert not complaints(job_max_restarts=0, mesh_relay="Auto", job_resume_args=[], job_checkpoint_dir="")


@pytest.mark.parametrize("value", ["hunter2", ["hunter2"], {"hunter2 x": "a"}, {"A": {"b": "hunter2"}}])
def test_complaints_show_no_secret(value):
    [complaint] = complaints(job_secrets=value)

    assert "hunter2" not in complaint


def test_settings_print_without_secrets():
    assert "hunter2" not in repr(
        factories.settings(job_secrets={"A": "hunter2"}, node_registry_password="hunter2")
    )


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("job_setup", "echo \0", "NUL byte"),
        ("job_script", "a\0.py", "NUL byte"),
        ("job_include", ["a\0"], "NUL byte"),
        ("job_timeout", float("inf"), "must be a whole number"),
        ("job_timeout", float("nan"), "must be a whole number"),
        ("job_timeout", "Infinity", "must be a whole number"),
        ("job_join_timeout", 10**400, "nine digits"),
    ],
    ids=range(7),
)
def test_a_value_that_no_program_could_take_is_named(name, value, said):
    (complaint,) = complaints(**{name: value})
    assert complaint.startswith(name)
    assert said in complaint
