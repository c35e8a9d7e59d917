import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.planner import members

from .factories import fleet, key, provisioned, survey, table, with_job


def addresses(planned):
    return {name: int(member["address"].split(".")[3]) for name, member in planned["members"].items()}


def new(name, **changes):
    return survey(name, public_key=key(name), **changes)


def store(planned, surveys, names):
    for name in names:
        surveys[name]["membership"] = {"host": name, "table": planned}


@pytest.fixture
def surveys():
    return provisioned(fleet("abc"))


def test_host_added_in_the_middle_takes_neither_an_unreachable_nor_an_absent_members_address(surveys):
    planned = table(fleet("anb"), {"a": surveys["a"], "n": new("n")}, changing="n")

    assert addresses(planned) == {"a": 1, "b": 2, "c": 3, "n": 4}
    assert planned["members"]["b"]["public_key"] == key("b")
    [warning] = members.warnings(fleet("anb"), planned)
    assert warning.startswith("c: a member that is not in the inventory")


def test_host_that_was_never_reached_has_its_address_reserved():
    surveys = {name: new(name) for name in "ac"}
    store(table(fleet("abc"), surveys), surveys, "ac")

    assert addresses(table(fleet("nabc"), surveys | {"n": new("n")})) == {"a": 1, "b": 2, "c": 3, "n": 4}


def test_reinstalled_host_keeps_its_address(surveys):
    surveys["b"] = survey("b", public_key=key("fresh"))

    member = table(fleet("abc"), surveys)["members"]["b"]

    assert (member["address"], member["public_key"]) == ("10.100.10.2", key("fresh"))


def test_table_of_a_killed_run_does_not_move_hosts_that_were_set_up_without_it(surveys):
    surveys["x"] = new("x")
    store(table(fleet("abcx"), surveys), surveys, "a")
    surveys["y"] = new("y")
    store(table(fleet("abcyx"), {name: surveys[name] for name in "bcyx"}), surveys, "bcyx")

    assert addresses(table(fleet("abcyx"), surveys)) == {"a": 1, "b": 2, "c": 3, "y": 4, "x": 5}


def test_address_given_out_twice_stays_with_one_host(surveys):
    for known, name in ("ax", "by"):
        surveys[name] = new(name)
        part = {known: surveys[known], name: surveys[name]}
        store(table(fleet(f"abc{name}"), part), surveys, part)

    assert addresses(table(fleet("abcxy"), surveys)) == {"a": 1, "b": 2, "c": 3, "x": 4, "y": 5}


def test_rename_is_followed_in_the_middle_of_a_rotation(surveys):
    surveys["b"]["next_public_key"] = key("next")
    store(table(fleet("abc"), surveys), surveys, "abc")
    surveys["z"] = surveys.pop("b") | {"public_key": key("next"), "next_public_key": None}

    assert addresses(table(fleet("azc"), surveys)) == {"a": 1, "z": 2, "c": 3}


def test_new_host_under_a_renamed_hosts_old_name_gets_its_own_hostname(surveys):
    surveys["z"] = surveys.pop("b")
    store(table(fleet("azc"), surveys), surveys, "azc")

    planned = table(fleet("bazc"), surveys | {"b": survey("b", public_key=key("other"))})

    assert planned["members"]["z"]["hostname"] == "wiretrain-b" != planned["members"]["b"]["hostname"]


@pytest.mark.parametrize(("original", "hosts"), [("b", "abcz"), ("y", "aycz")])
def test_clone_is_refused(surveys, original, hosts):
    surveys[original] = surveys["z"] = surveys.pop("b")

    with pytest.raises(WiretrainError, match=f"^z: this machine has the key of {original}"):
        table(fleet(hosts), surveys)


def test_removal_revokes_the_staged_key_too_and_outweighs_a_higher_revision(surveys):
    surveys["c"]["next_public_key"] = key("next")
    store(table(fleet("abc"), surveys), surveys, "abc")
    removed = surveys.pop("c")
    store(table(fleet("ab", mesh_remove="c"), surveys), surveys, "a")
    surveys["b"]["membership"]["table"]["revision"] = 9

    planned = table(fleet("ab"), surveys)

    assert planned["revoked"] == {key("c"): "c", key("next"): "c"}
    assert (addresses(planned), planned["revision"]) == ({"a": 1, "b": 2}, 10)
    with pytest.raises(WiretrainError, match=r"^c: its key was revoked"):
        table(fleet("abc"), surveys | {"c": removed})
    assert "c" in table(fleet("abc"), surveys | {"c": survey("c", public_key=key("fresh"))})["members"]


def test_misspelt_removal_is_warned_of(surveys):
    hosts = fleet("abc", mesh_remove="C")

    [warning] = members.warnings(hosts, table(hosts, surveys))

    assert warning.startswith("C: named in mesh_remove, but no member has that name")


def test_someone_elses_mesh_is_not_merged(surveys):
    surveys["x"] = provisioned(fleet("xy"))["x"]

    with pytest.raises(WiretrainError, match=r"^x: in a mesh with y"):
        table(fleet("abcx"), surveys)


def test_parts_of_one_inventory_that_were_founded_apart_merge():
    surveys = {name: new(name) for name in "ab"}
    for name in "ab":
        store(table(fleet("abc"), {name: surveys[name]}), surveys, name)

    assert addresses(table(fleet("ab"), surveys)) == {"a": 1, "b": 2}


def test_pins(surveys):
    def pinned(hosts, **pins):
        return fleet(hosts, host_vars={name: {"mesh_address": f"10.100.10.{n}"} for name, n in pins.items()})

    assert addresses(table(pinned("abc", a=2, b=1), surveys)) == {"a": 2, "b": 1, "c": 3}
    # a is outside the limit, so it has yet to move to its pin.
    waiting = table(pinned("abcn", a=4), surveys | {"n": new("n")}, changing="n")
    assert addresses(waiting) == {"a": 1, "b": 2, "c": 3, "n": 5}
    with pytest.raises(WiretrainError, match=r"^a: mesh_address 10.100.10.2 belongs to b"):
        table(pinned("abc", a=2), surveys)


def test_new_subnet_needs_every_member(surveys):
    moved = fleet("abc", mesh_subnet="10.9.0.0/24")

    assert table(moved, surveys)["members"]["c"]["address"] == "10.9.0.3"
    with pytest.raises(WiretrainError, match=r"^c: has 10.100.10.3, outside mesh_subnet 10.9.0.0/24"):
        table(moved, surveys, changing="ab")


def test_absent_members_can_fill_the_subnet():
    surveys = provisioned(fleet("ab", mesh_subnet="10.9.0.0/30"))

    with pytest.raises(WiretrainError, match=r"^n: mesh_subnet 10.9.0.0/30 has no free address"):
        table(fleet("an", mesh_subnet="10.9.0.0/30"), {"a": surveys["a"], "n": new("n")})


def test_mtu_fits_the_smallest_uplink_even_while_that_host_is_away():
    surveys = {"a": new("a", uplink_mtu=9000), "b": new("b", uplink_mtu=1460)}
    assert table(fleet("a"), {"a": surveys["a"]})["mtu"] == 1420
    store(table(fleet("ab"), surveys), surveys, "ab")

    assert table(fleet("ab"), {"a": surveys["a"]})["mtu"] == 1380
    assert table(fleet("ab", mesh_mtu=1280), surveys)["mtu"] == 1280


@pytest.mark.parametrize(
    ("hosts", "change", "named"),
    [
        ("ab", {"mesh_remove": "c"}, "c: mesh_remove"),
        ("abc", {"host_vars": {"b": {"mesh_port": 4000}}}, "b: a new mesh_address or mesh_port"),
        ("abc", {"host_vars": {"b": {"mesh_address": "10.100.10.9"}}}, "b: a new mesh_address or mesh_port"),
        ("abc", {"mesh_subnet": "10.9.0.0/24"}, "a, b, c: a new mesh_address or mesh_port"),
    ],
)
def test_table_that_would_cut_a_running_job_is_refused_unless_allowed(surveys, hosts, change, named):
    with_job(surveys)
    read = {name: surveys[name] for name in hosts}

    with pytest.raises(WiretrainError, match=f"^{named} would end the running job 'default'"):
        table(fleet(hosts, **change), read)
    assert table(fleet(hosts, **change, node_recreate=True), read)["revision"] == 2
    assert table(fleet(hosts, **change), with_job(read, state="succeeded"))["revision"] == 2


def test_running_job_allows_new_hosts_keys_endpoints_and_removing_a_bystander(surveys):
    del surveys["c"]
    with_job(surveys)
    surveys["a"]["next_public_key"] = key("next")
    hosts = fleet("anb", mesh_remove="c", host_vars={"b": {"mesh_endpoint": "moved.example"}})

    planned = table(hosts, surveys | {"n": new("n")})

    assert addresses(planned) == {"a": 1, "b": 2, "n": 3}
    assert planned["members"]["a"]["next_public_key"] == key("next")
    assert planned["members"]["b"]["endpoint"] == "moved.example:51820"
