"""Runs each Python program of the documentation in a separate process."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# aot_eager traces the same graph as Inductor, which would need a C++ compiler and another minute.
PRELUDE = """
import functools, torch, hintaug_transforms
torch.manual_seed(0)
torch.compile = functools.partial(torch.compile, backend="aot_eager")
changed, forward = [], hintaug_transforms.HintAugment.forward

def forward_and_record(self, batch, labels, **inputs):
    result = forward(self, batch, labels, **inputs)
    changed.append(not torch.equal(result, batch))
    return result

hintaug_transforms.HintAugment.forward = forward_and_record
"""
AUGMENTATION_ASSERTION = "\nassert any(changed) and hint_aug.stats.step > 0 and hint_aug.confusion.sum() > 0\n"


def extract_python_code(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


SETUP, *SECTIONS = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
PROGRAMS = {
    section.splitlines()[0]: extract_python_code(SETUP + section)
    for section in SECTIONS
    if extract_python_code(section)
}
PROGRAMS["README"] = extract_python_code((ROOT / "README.md").read_text(encoding="utf-8"))
# Two epochs of 16 images. If the saved state were not loaded, the repeated epoch would make the ratio 1.5.
PROGRAMS["The transformers Trainer"] += "assert 0.75 < hint_aug.stats.images / (32 * hint_aug.p) < 1.25"


def make_single_rank_environment():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "RANK": "0", "WORLD_SIZE": "1"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_runs(name, tmp_path):
    (tmp_path / "program.py").write_text(PRELUDE + PROGRAMS[name] + AUGMENTATION_ASSERTION, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment |= make_single_rank_environment() if "DDP" in name else {}
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=environment, check=True)


def test_relative_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        page.parent / link for page in pages for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
