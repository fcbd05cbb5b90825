"""The installed package runs outside the checkout and without its optional dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["triton", "matplotlib", "peft", "transformers", "pandas"]))
from pathlib import Path
import timm, torch, hintaug_transforms as package

package_directory = Path(package.__file__).parent
assert package_directory.parent == Path(sys.argv[1]) and (package_directory / "py.typed").exists(), package_directory
model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=3)
batch = torch.randn(4, 3, 32, 32)
assert (package.HintAugment(package.frozen_reference(model), model)(batch, model(batch).argmax(dim=1)) != batch).any()
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs(source, tmp_path):
    site_directory, project_directory = tmp_path / "site", tmp_path / "project"
    shutil.copytree(ROOT, project_directory, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "results"))
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-q", project_directory], check=True)
        (target,) = project_directory.glob("dist/*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            subprocess.run(["git", *command], cwd=project_directory, check=True, capture_output=True)
        target = f"git+{project_directory.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site_directory, target], check=True
    )
    assert {path.name.split("-")[0] for path in site_directory.iterdir()} == {"hintaug_transforms"}
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    subprocess.run([sys.executable, "-c", PROGRAM, site_directory], cwd=tmp_path, env=environment, check=True)
