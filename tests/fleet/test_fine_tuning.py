"""The files and commands of docs/fine-tuning.md, in the page's order."""

import json
import re
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

from ..waiting import wait_for
from .harness import BIN, ROOT

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.S)
LOSSES = """
    import json, torch
    from generate import model, tokenizer
    ids = torch.tensor([tokenizer(open("data/texts/train.txt").read(2000)).input_ids])
    tuned = model(ids, labels=ids).loss.item()
    with model.disable_adapter():
        print(json.dumps([tuned, model(ids, labels=ids).loss.item()]))
"""


def serve_requirements(fleet):
    """The lab reaches no index."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest=../wheels"]
    fleet.run([*download, "--python-version=3.11", "-r", "requirements.txt", f"torch=={version('torch')}"])
    next(fleet.folder.glob("../wheels/torch-*")).unlink()  # The image has it.
    wheels = fleet.lab.services.publish(fleet.folder.parent / "wheels", "fine-tuning")
    with (fleet.folder / "requirements.txt").open("a") as stream:
        stream.write(f"--no-index\n--trusted-host {fleet.lab.services.fqdn}\n-f {wheels}/\n")


def test_the_page_leads_through_a_crash_to_a_better_model(fleet):
    fleet.use("node1", "node2")
    fleet.folder /= "project"
    (fleet.folder / "inventory").mkdir(parents=True)
    (fleet.folder / "inventory/gpus").write_text(fleet.inventory.read_text())
    fleet.env |= {"PATH": f"{fleet.env['PATH']}:{BIN}", "HF_HUB_DISABLE_TELEMETRY": "1"}
    said = []
    for language, text in BLOCKS:
        if language != "sh":
            name = Path(text.splitlines()[0].removeprefix("# "))
            (fleet.folder / name).write_text(text)
            if name.name == "requirements.txt":
                serve_requirements(fleet)
            continue
        if "kill" in text:
            wait_for(lambda: "every node holds" in fleet.log("node1"), "a safe save", 600)
        for_the_lab = text.replace("b.example", "node2").replace("finetune.py", "finetune.py --use_cpu")
        said.append(fleet.run(["bash", "-ec", for_the_lab], timeout=1200))

    assert fleet.job()["state"] == "succeeded"
    assert fleet.job()["attempt"] == 2
    assert re.search(r"[Rr]esum.*checkpoint-\d0", fleet.log("node2"))
    assert said[-1].stdout.startswith("The for statement")
    saves = fleet.folder / "results/default/checkpoint"
    assert sorted(path.name for path in saves.glob("[!.]*")) == ["checkpoint-50", "checkpoint-60", "final"]
    assert (saves / "checkpoint-60/rng_state_1.pth").exists()
    tuned, base = json.loads(fleet.run(["python", "-c", textwrap.dedent(LOSSES)]).stdout.splitlines()[-1])
    assert tuned < base - 0.1
