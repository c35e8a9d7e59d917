"""node_requirements as editors and tools write it."""

import pytest

from ansible_collections.wiretrain.fleet.plugins.module_utils.contract.errors import WiretrainError
from ansible_collections.wiretrain.fleet.plugins.plugin_utils.transfer import requirements

PLAIN = """\
# For the café's model.
--extra-index-url https://index.example/simple
-f https://wheels.example/
-f /opt/wheels
--find-links \\
    "https://more.example/"
-r https://team.example/base.txt
-r /only/in/the/image.txt
-e git+https://git.example/lib.git#egg=lib
-e lib @ git+https://git.example/lib.git
/opt/wheels/a-1-py3-none-any.whl
b @ https://wheels.example/b-1.tar.gz
tqdm>=4 ; python_version >= "3.9" \\
    --hash=sha256:00
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="requirements.txt", **saving):
        (tmp_path / name).write_text(text, **{"encoding": "utf-8", **saving})
        return requirements.read(str(tmp_path / name))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_however_it_was_saved_hosts_get_the_same_text(read, encoding, newline):
    assert read(PLAIN, encoding=encoding, newline=newline) == (PLAIN, "")


def test_what_it_includes_is_sent_along_once(read, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/the base.txt").write_text("numpy\n-r ../requirements.txt\n--constraint=pins.txt")
    (tmp_path / "more/pins.txt").write_text("numpy<3\n-r extra.txt")
    (tmp_path / "more/extra.txt").write_text("six")

    found = read('-r "more/the base.txt"  # Shared.\ntqdm\n--requirement more/the base.txt')

    assert (found.text.split(), found.constraints) == (["numpy", "six", "tqdm"], "numpy<3")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-r gone.txt", "names .*gone.txt, which cannot be read"),
        ("-e .", "install it from job_src with job_setup"),
        ("-e third_party/lib", "job_setup"),
        (".[train]", "job_setup"),
        ("wheels/a-1-py3-none-any.whl", "job_setup"),
        ("--find-links ./wheels", "job_setup"),
        ("certifi @ file:///croot/certifi_1707229174982/work/certifi", "pip list --format=freeze"),
        ("numpy\u00a0>= 2", r"U\+00A0"),
    ],
)
def test_what_cannot_work_is_refused_by_its_line(read, line, words):
    with pytest.raises(WiretrainError, match=f"line 2 of .*requirements.txt.*{words}"):
        read(f"tqdm\n{line}\n")


def test_other_files_are_named(read):
    with pytest.raises(WiretrainError, match="must be a file for `pip install -r`"):
        read("dependencies: [numpy]", "environment.yml")
    with pytest.raises(WiretrainError, match="Save it as UTF-8"):
        read("# café", encoding="latin-1")
    with pytest.raises(WiretrainError, match="more than 1 MiB"):
        requirements.read("/dev/zero")
