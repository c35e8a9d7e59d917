"""The images that users bring, how they reach a host, and what is layered on and mounted in them."""

import base64
import json
import re

import pytest

from .standins import images

SCRIPT = """
    import json, os, pathlib, subprocess, sys
    import torch, torch.distributed as dist
    import greeting

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        optimizer.zero_grad()
        loss = (model(torch.ones(1)) - 3).square().sum()
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()

    pathlib.Path("/scratch/note").write_text("from a worker")
    report = {
        "learnt": loss.item() < 1e-3,
        "python": sys.prefix,
        "user": [os.getuid(), os.getgid()],
        "wheel": greeting.TEXT,
        "jq": subprocess.check_output(["jq", ".rows", "/data/set.json"], text=True).strip(),
    }
    pathlib.Path(os.environ["WIRETRAIN_OUTPUT_DIR"], "report.json").write_text(json.dumps(report))
"""


@pytest.fixture(autouse=True)
def tidy(lab):
    """These tests keep their images under the name `custom`, and their folders in /srv/custom."""
    yield
    for host in lab.hosts:
        host.run(
            "docker ps -aq | xargs -r docker rm -f;"
            "docker images --format '{{.Repository}}:{{.Tag}}' | grep custom | xargs -r docker rmi -f;"
            "umount --quiet /srv/custom/*; rm -rf /srv/custom"
        )


def test_a_conda_image_trains_with_the_users_packages_and_folders(lab, fleet):
    host = lab.host("node1")
    images.derive(
        lab,
        host,
        "custom:conda",
        images.conda_script(lab) + "useradd --create-home researcher",
        f"ENV PATH=/opt/conda/bin:{images.SYSTEM_PATH}",
        "USER researcher",
        'ENTRYPOINT ["/bin/false"]',
    )
    host.put("/srv/custom/data/set.json", '{"rows": 7}')
    host.run(
        "cd /srv/custom && mkdir disk locked scratch"
        " && mount -t tmpfs -o size=1g tmpfs disk && mount -t tmpfs -o size=1m tmpfs scratch"
    )
    wheels = images.publish_wheel(lab, fleet.folder)
    requirements = f"--no-index\n--trusted-host {lab.services.fqdn}\n-f {wheels}\ngreeting\n"
    (fleet.folder / "requirements.txt").write_text(requirements, encoding="utf-8-sig", newline="\r\n")
    fleet.use("node1")
    variables = {
        "node_image": "custom:conda",
        "node_packages": ["jq"],
        "node_requirements": "requirements.txt",
        "node_volumes": [
            "/srv/custom/data:/data:ro",
            "/srv/custom/locked:/locked",
            "/srv/custom/scratch:/scratch",
        ],
        "node_user": "1234:4321",
        "node_data_dir": "/srv/custom/disk",
        "job_src": fleet.code(train=SCRIPT),
        "job_script": "train.py",
    }

    before_launch = fleet.play("site", **variables).stderr
    report = json.loads(fleet.result("node1", "output/report.json").read_text())
    assert report == {
        "learnt": True,
        "python": "/opt/conda",
        "user": [1234, 4321],
        "wheel": "hello",
        "jq": "7",
    }
    assert host.run("stat --format=%u:%g /srv/custom/scratch/note").stdout == "1234:4321\n"
    assert host.run("find /srv/custom/disk -name report.json").stdout
    assert "node1: the workers cannot write to /locked" in before_launch
    assert "node1: the volume /srv/custom/scratch is nearly full" in before_launch
    assert "cannot write to /data" not in before_launch

    launch = fleet.job()["launch"]
    host.run("mount -o remount,bind,ro /srv/custom/disk")
    fleet.node("node1", "fallocate --length 900m /job/ballast")
    refused = fleet.play("train", ok=False, job_rerun=True, **variables)
    assert "node1: its data folder is nearly full" in refused.text
    assert "node1: its data folder cannot be written" in refused.text
    assert fleet.job()["launch"] == launch


def test_an_image_as_uv_makes_it_gets_requirements_and_job_setups_packages(lab, fleet):
    """Its Python lies in root's home, its venv has no pip, and nothing puts that venv on PATH."""
    images.derive(
        lab, lab.host("node1"), "custom:uv", images.uv_script(lab), f"ENV PATH={images.SYSTEM_PATH}"
    )
    index = f"--no-index --trusted-host {lab.services.fqdn} -f {images.publish_wheel(lab, fleet.folder)}"
    (fleet.folder / "base.txt").write_text(index.replace(" -", "\n-") + "\ngreeting\n")
    (fleet.folder / "requirements.txt").write_text("-r base.txt\n", encoding="utf-16", newline="\r\n")
    images.write_wheel(fleet.folder / "src", "farewell")
    script = "import farewell, greeting, sys, torch; print('found', greeting.__file__, farewell.__file__)"
    fleet.use("node1")
    variables = {"node_image": "custom:uv", "node_requirements": "requirements.txt", "job_script": "train.py"}

    said = fleet.play(
        "site", job_src=fleet.code(train=script), job_setup="pip install --no-index *.whl", **variables
    )

    assert re.search(
        r"found /root/app/.venv/\S+/greeting.py /job/jobs/default@\S+/python/\S+/farewell.py", said.text
    )

    container = fleet.inspect("node1")["Id"]
    refused = fleet.play("provision", ok=False, node_image="custom:uv", node_python="/usr/bin/python3")
    assert "its node is kept, as a new one would not work: workers cannot import torch" in refused.text
    assert fleet.inspect("node1")["Id"] == container


def test_a_dnf_image_gets_a_tunnel_and_is_told_from_another_of_its_tag(lab, fleet):
    """Rocky is a stand-in: Debian's programs, packed as RPMs and installed by real dnf."""
    images.derive(lab, lab.host("node1"), "custom:latest", images.rocky_script(lab))
    lab.host("node2").run(f"docker tag {lab.node_image} custom:latest")
    fleet.use("node1", "node2")

    refused = fleet.play("site", ok=False, node_image="custom:latest")
    assert "node2: custom:latest is a different image here than on node1" in refused.text
    assert fleet.job() is None

    assert fleet.node("node1", "command -v apt-get", check=False).stdout == ""
    assert "wireguard-tools" in fleet.node("node1", "dnf list --installed").stdout
    handshakes = fleet.node("node1", "wg show wg0 latest-handshakes").stdout
    assert int(handshakes.split()[1]) > 0


@pytest.fixture
def private_image(lab):
    """A small image that is in the lab's registry and in the controller's engine, and on no host."""
    services, builder, rootfs = lab.services, lab.host("node3"), images.small_rootfs(lab)
    name, path = f"{services.registry}/team/custom:1", f"ENV PATH={images.SYSTEM_PATH}"
    builder.run(f"docker import --change='{path}' {services.publish(rootfs, 'small.tar')} {name}")
    builder.run(
        f"export DOCKER_CONFIG=/srv/custom/login"
        f" && docker login --username={services.registry_user} --password-stdin {services.registry}"
        f" && docker push {name}",
        input=services.registry_password,
    )
    lab.engine.docker("import", f"--change={path}", rootfs, name)
    yield name
    lab.engine.docker("rmi", name)


def test_an_image_comes_from_a_private_registry_or_from_the_controller(lab, fleet, private_image):
    user, password = lab.services.registry_user, lab.services.registry_password
    # node2 has no login, so only the controller can give it the image.
    fleet.use(f"node1 node_registry_username={user}", "node2 node_image_source=controller")
    (fleet.folder / "vault-key").write_text("open sesame")
    (fleet.folder / "host_vars").mkdir()
    vault = "--vault-password-file=vault-key"

    def provision(given, *flags, ok=True):
        encrypt = ["ansible-vault", "encrypt_string", vault, "--stdin-name=node_registry_password"]
        (fleet.folder / "host_vars/node1.yml").write_text(fleet.run(encrypt, stdin=given).stdout)
        return fleet.play("provision", vault, "-vvv", "--diff", *flags, ok=ok, node_image=private_image)

    refused = provision("wrong-password", "--limit=node1", ok=False)
    assert f"cannot pull {private_image}" in refused.text
    assert "401 Unauthorized" in refused.text
    assert "wrong-password" not in refused.text

    first = provision(password)
    assert "2 node(s) up" in first.text
    assert "/image-" in first.text
    sealed = json.dumps({"username": user, "password": password})
    secrets = [
        password,
        *(base64.b64encode(text.encode()).decode() for text in (f"{user}:{password}", sealed)),
    ]
    assert [secret for secret in secrets if secret in first.text] == []
    search = "grep -rlsFf - /etc /home /root /run /tmp /var/lib/wiretrain /var/log /var/tmp -D skip"
    assert lab.host("node1").run(search, input="\n".join(secrets), check=False).stdout == ""
    assert lab.host("node2").run("find /home /root /tmp /var/tmp -name 'image-*'").stdout == ""

    again = provision(password)
    assert again.changed == {"node1": 0, "node2": 0}
    assert "/image-" not in again.text
