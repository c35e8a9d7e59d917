"""The member table: who is in the mesh, with which address and key."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from ipaddress import IPv4Address

from ...module_utils.contract.errors import listed
from ...module_utils.contract.files import digest_of
from ...module_utils.contract.jobs import JobRecord, is_active
from ...module_utils.contract.mesh import WIREGUARD_OVERHEAD, Member, Table, own_member
from ...module_utils.contract.queue_entries import Waiting
from ...module_utils.contract.survey import Survey
from . import pods, wording
from .fleet import MAX_HOSTS, Fleet, Host
from .problems import Problems, shared

LARGEST_AUTO_MTU = 1420


def plan_table(
    fleet: Fleet, surveys: Mapping[str, Survey], *, changing: Collection[str], problems: Problems
) -> Table:
    """Merge what the hosts store with the inventory. Only the `changing` hosts take on new settings."""
    settings = fleet.settings
    stored = _stored_tables(fleet, surveys, problems)
    revoked = {key: host for table in stored for key, host in table["revoked"].items()}
    known = _known_members(_claims(fleet, surveys, stored, revoked), revoked)
    _follow_renames(fleet, surveys, known, problems)
    revoked |= _removed_keys(fleet, surveys, stored, known)
    known = {
        name: member
        for name, member in known.items()
        if name not in settings.mesh_remove and keys_of([member]).isdisjoint(revoked)
    }

    members = {name: member for name, member in known.items() if name not in fleet.hosts}
    for name, address in _assign_addresses(fleet, known, changing, problems).items():
        member = _member(fleet.hosts[name], address, known.get(name), surveys.get(name), name in changing)
        if not keys_of([member]).isdisjoint(revoked):
            problems.add(
                name,
                f"its key was revoked with mesh_remove. Take it out of the inventory, or run "
                f"{wording.verb('teardown')} with --limit on it so that it can join with a new key.",
            )
        members[name] = member
    _make_hostnames_unique(settings.mesh_name, members, known)
    if len(members) > MAX_HOSTS:
        problems.add(
            (), f"the mesh would have {len(members)} members, of at most {MAX_HOSTS}. Use mesh_remove."
        )

    uplinks = [member["uplink_mtu"] for member in members.values() if member["uplink_mtu"]]
    table = Table(
        # The id is not random, so two controllers that create this mesh at once choose the same.
        mesh_id=stored[0]["mesh_id"] if stored else digest_of(members)[:16],
        revision=stored[0]["revision"] if stored else 0,
        subnet=str(settings.mesh_subnet),
        mtu=settings.mesh_mtu or min([LARGEST_AUTO_MTU, *(mtu - WIREGUARD_OVERHEAD for mtu in uplinks)]),
        mtu_is_auto=settings.mesh_mtu is None,
        members=members,
        revoked=revoked,
    )
    if not stored or any(old != table for old in stored if old["revision"] == table["revision"]):
        table["revision"] += 1
    _protect_jobs(fleet, surveys, table, problems)
    return table


def warnings(fleet: Fleet, table: Table) -> list[str]:
    found = Problems()
    for name in sorted(table["members"].keys() - fleet.hosts.keys()):
        found.add(
            name,
            "a member that is not in the inventory. It stays and gets no new job; mesh_remove revokes it.",
        )
    for name in fleet.settings.mesh_remove:
        if name not in table["revoked"].values():
            found.add(name, "named in mesh_remove, but no member has that name. Check its spelling.")
    return found.lines()


def hostname(mesh_name: str, host: str) -> str:
    """The container's host name. It differs from the inventory's, which peers may resolve as an endpoint."""
    plain = f"{mesh_name}-{host}"
    label = re.sub(r"[^a-z0-9]+", "-", plain.lower())[:56].strip("-")
    return label if label == plain else f"{label}-{digest_of(plain)[:6]}"


def tables_of(surveys: Mapping[str, Survey]) -> dict[str, Table]:
    """The member table that each host stores."""
    return {name: each["membership"]["table"] for name, each in surveys.items() if each["membership"]}


def addresses(surveys: Mapping[str, Survey]) -> dict[str, str]:
    """The mesh address that each host's own table gives it."""
    return {
        name: own_member(each["membership"])["address"]
        for name, each in surveys.items()
        if each["membership"]
    }


def keys_of(members: Iterable[Member]) -> set[str]:
    return {key for member in members for key in (member["public_key"], member["next_public_key"]) if key}


def _stored_tables(fleet: Fleet, surveys: Mapping[str, Survey], problems: Problems) -> list[Table]:
    """Each distinct table, the newest first."""
    holders = tables_of(surveys)
    tables: list[Table] = []
    for table in sorted(holders.values(), key=lambda table: -table["revision"]):
        if table not in tables:
            tables.append(table)
    if len({table["mesh_id"] for table in tables}) == 1:
        return tables
    # Hosts of this inventory that were provisioned separately may merge, but not with a foreign mesh.
    ours = {*fleet.hosts, *fleet.settings.mesh_remove}
    our_keys = {survey["public_key"] for survey in surveys.values()}
    for table in tables:
        others = (
            m for other in tables if other["mesh_id"] != table["mesh_id"] for m in other["members"].values()
        )
        strangers = sorted(
            name
            for name, member in table["members"].items()
            if name not in ours and member["public_key"] and keys_of([member]).isdisjoint(our_keys)
        )
        if strangers and keys_of(table["members"].values()).isdisjoint(keys_of(others)):
            problems.add(
                [name for name, held in holders.items() if held == table],
                f"in a mesh with {listed(strangers)}, apart from the other hosts' mesh of the same name. If "
                "these are two meshes, list only one's hosts, or choose another mesh_name and mesh_port. If "
                "those members are gone, name them in mesh_remove.",
            )
    return tables


def _claims(
    fleet: Fleet, surveys: Mapping[str, Survey], stored: list[Table], revoked: Mapping[str, str]
) -> Iterator[tuple[str, Member]]:
    """The stored entries, the most trusted first.

    Runs that could not see each other leave tables that contradict each other, so the highest revision
    need not be right. A host's own entry is what its node really uses.
    """
    memberships = {name: membership for name, s in surveys.items() if (membership := s["membership"])}
    for name, own in sorted(memberships.items(), key=lambda item: -item[1]["table"]["revision"]):
        if own["host"] == name or own["host"] not in fleet.hosts:
            yield own["host"], own["table"]["members"][own["host"]]
    for table in stored:
        removed_since = {name for key, name in revoked.items() if key not in table["revoked"]}
        yield from ((n, m) for n, m in table["members"].items() if m["public_key"] and n not in removed_since)
    for table in stored:
        yield from ((n, m) for n, m in table["members"].items() if not m["public_key"] and n in fleet.hosts)


def _known_members(claims: Iterable[tuple[str, Member]], revoked: Mapping[str, str]) -> dict[str, Member]:
    """Keep each host's first entry whose address and keys no earlier entry has."""
    known: dict[str, Member] = {}
    taken = set(revoked)
    for name, member in claims:
        if name not in known:
            wanted = {member["address"], *keys_of([member])}
            if wanted.isdisjoint(taken):
                known[name] = member
                taken |= wanted
    return known


def _follow_renames(
    fleet: Fleet, surveys: Mapping[str, Survey], known: dict[str, Member], problems: Problems
) -> None:
    """A key identifies a machine, whatever the inventory calls it."""
    owners = {key: name for name, member in known.items() for key in keys_of([member])}
    advice = f"Check ansible_host; if it is a clone, run {wording.verb('teardown')} with --limit on it."
    for key, names in shared({name: survey["public_key"] for name, survey in surveys.items()}).items():
        if owners.get(key) not in fleet.hosts:
            problems.add(names[1:], f"this machine has the key of {names[0]}. {advice}")
    for name, survey in surveys.items():
        former = owners.get(survey["public_key"] or "", name)
        if former in fleet.hosts and former != name:
            problems.add(name, f"this machine has the key of {former}. {advice}")
        elif former != name and former in known:
            known[name] = known.pop(former)


def _removed_keys(
    fleet: Fleet, surveys: Mapping[str, Survey], stored: list[Table], known: Mapping[str, Member]
) -> dict[str, str]:
    """Each key that any table has under a name in mesh_remove, unless its machine has been renamed since."""
    in_use = keys_of(member for name, member in known.items() if name in fleet.hosts)
    in_use |= {key for s in surveys.values() for key in (s["public_key"], s["next_public_key"]) if key}
    return {
        key: name
        for table in stored
        for name in table["members"].keys() & fleet.settings.mesh_remove
        for key in keys_of([table["members"][name]]) - in_use
    }


def _assign_addresses(
    fleet: Fleet, known: Mapping[str, Member], changing: Collection[str], problems: Problems
) -> dict[str, str]:
    subnet = fleet.settings.mesh_subnet
    pins = {name: str(h.settings.mesh_address) for name, h in fleet.hosts.items() if h.settings.mesh_address}
    holders: dict[str, str] = {}
    for name, member in known.items():
        address = member["address"]
        fits = subnet.network_address < IPv4Address(address) < subnet.broadcast_address
        if member["public_key"] is None:  # The address is only reserved, so a host that pins it wins.
            if fits and name not in pins and address not in pins.values():
                holders[address] = name
        elif name not in changing and not fits:
            problems.add(
                name,
                f"has {address}, outside mesh_subnet {subnet}. A new range needs every member in the run, "
                "or in mesh_remove.",
            )
        elif fits and (name not in changing or name not in pins):
            holders[address] = name
    kept = set(holders.values())
    for name, pin in pins.items():
        if name not in kept and holders.setdefault(pin, name) != name and pins.get(holders[pin]) != pin:
            problems.add(name, f"mesh_address {pin} belongs to {holders[pin]}. Choose another.")

    assigned = {name: address for address, name in holders.items()}
    # No other host gets a pinned address, even if its own host cannot move to it in this run.
    taken = {*holders, *pins.values()}
    free = (address for address in map(str, subnet.hosts()) if address not in taken)
    for name in fleet.hosts:
        if name not in assigned and (spare := next(free, None)):
            assigned[name] = spare
        elif name not in assigned:
            problems.add(
                name, f"mesh_subnet {subnet} has no free address. Use a larger range, or mesh_remove."
            )
    return {name: assigned[name] for name in fleet.hosts if name in assigned}


def _member(host: Host, address: str, old: Member | None, survey: Survey | None, changing: bool) -> Member:
    if old is not None and old["public_key"] and not changing:
        member = old.copy()
    else:
        member = Member(
            address=address,
            public_key=old["public_key"] if old else None,
            next_public_key=None,
            endpoint=str(host.endpoint) if host.endpoint else None,
            endpoint_is_given=bool(host.endpoint and host.endpoint.ssh_route is None),
            local_addresses=survey["local_addresses"] if survey else [],
            relay=host.settings.mesh_relay,
            port=host.settings.mesh_port,
            uplink_mtu=survey["uplink_mtu"] if survey else None,
            hostname=old["hostname"] if old else hostname(host.settings.mesh_name, host.name),
        )
        if survey and (pod := survey["pod"]):
            member["endpoint"] = str(sshd) if (sshd := pods.endpoint(host, survey)) else None
            member["local_addresses"], member["relay"], member["uplink_mtu"] = [], False, None
            member["host_keys"] = pod["host_keys"]
    if survey and survey["public_key"]:
        member["public_key"], member["next_public_key"] = survey["public_key"], survey["next_public_key"]
    if survey and survey["ssh_keys"]:
        member["ssh_keys"] = survey["ssh_keys"]
    return member


def _make_hostnames_unique(mesh_name: str, members: dict[str, Member], known: Collection[str]) -> None:
    """A renamed member keeps its container's hostname, which a new host under its old name would get too."""
    taken = set()
    for name in [name for name in known if name in members] + [name for name in members if name not in known]:
        if members[name]["hostname"] in taken:
            members[name] = members[name].copy()
            members[name]["hostname"] = hostname(mesh_name, f"{name}.{members[name]['address']}")
        taken.add(members[name]["hostname"])


def _protect_jobs(fleet: Fleet, surveys: Mapping[str, Survey], table: Table, problems: Problems) -> None:
    """Refuse a table that would cut a running job's links."""
    by_hostname = {member["hostname"]: member for member in table["members"].values()}
    checked: set[str] = set()
    for name, survey in surveys.items():
        jobs: list[tuple[str, JobRecord | Waiting]] = [("queued", each) for each in survey["queue"]]
        jobs += [("running", job)] if (job := survey["job"]) and is_active(job) else []
        members = survey["membership"]["table"]["members"] if survey["membership"] else {}
        for state, each in (each for each in jobs if members and each[1]["launch"] not in checked):
            checked.add(each["launch"])
            for host in (host for host in each["hosts"] if host in members):
                old, new = members[host], by_hostname.get(members[host]["hostname"])
                stays = new and (new["address"], new["port"]) == (old["address"], old["port"])
                if not (stays or fleet.hosts.get(host, fleet.hosts[name]).settings.node_recreate):
                    change = "a new mesh_address or mesh_port" if new else "mesh_remove"
                    problems.add(
                        host,
                        f"{change} would end the {state} job '{each['name']}'. "
                        "Stop the job first, or set node_recreate=true.",
                    )
