import pytest

from wiretrain_lab import Lab

from .harness import Fleet, install, lab_in, wipe
from .standins import repositories


def pytest_itemcollected(item):
    if not (item.get_closest_marker("journey") or item.get_closest_marker("chaos")):
        item.add_marker("long")


@pytest.fixture(scope="session")
def venv(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("venv"))


@pytest.fixture(scope="session")
def lab(venv, tmp_path_factory):
    with lab_in(tmp_path_factory.mktemp("lab"), venv, "--hosts=3") as folder:
        yield Lab(folder)


@pytest.fixture(scope="session")
def lab_state():
    return {"provisioned": False}


@pytest.fixture
def fleet(lab, lab_state, venv, tmp_path):
    """Hosts without a mesh. The test may leave any mesh behind, but must undo what else it does to a host."""
    lab_state["provisioned"] = False
    wipe(lab)
    return Fleet(lab, tmp_path, venv)


def provisioned(fleet, lab_state, session):
    lab = fleet.lab
    if not lab_state["provisioned"]:
        wipe(lab)
        fleet.play("provision")
    failures = session.testsfailed
    yield fleet
    jobs = [fleet.job(host.name) for host in lab.hosts]
    idle = all(job is None or job["ended_at"] for job in jobs)
    lab_state["provisioned"] = idle and session.testsfailed == failures


@pytest.fixture
def mesh(lab, lab_state, venv, tmp_path, request):
    """Three provisioned hosts with no running job. The test must leave their mesh as it found it."""
    yield from provisioned(Fleet(lab, tmp_path, venv), lab_state, request.session)


@pytest.fixture(scope="class")
def shared_mesh(lab, lab_state, venv, tmp_path_factory, request):
    """The same, for a class of tests that look at one job."""
    yield from provisioned(Fleet(lab, tmp_path_factory.mktemp("mesh"), venv), lab_state, request.session)


@pytest.fixture
def disposable(lab):
    """Gives out hosts, and reinstalls them after the test."""
    taken = []

    def take(name):
        taken.append(lab.host(name))
        return taken[-1]

    yield take
    for host in taken:
        host.reinstall()


@pytest.fixture
def vendors(lab):
    url = repositories.of_vendors(lab)
    return {"host_nvidia_repository": f"{url}/nvidia", "host_docker_repository": f"{url}/docker"}
