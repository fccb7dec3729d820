"""Runs the programs that check and apply what is in deploy/ and terraform/."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .setup import FIXTURES, ROOT

TOOLS = FIXTURES / "deploy/bin"


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None, code: int = 0) -> str:
    """Gives its stdout, and after a failure its stderr too."""
    done = subprocess.run(command, env={**os.environ, **(env or {})}, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == code, f"{command} exited with {done.returncode}:\n{done.stdout[-8000:]}{done.stderr}"
    return done.stdout + (done.stderr if code else "")


def readme_example() -> str:
    return (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]


class Terraform:
    """`tofu` or `terraform` in a copy of the modules, with the providers that are installed and no registry."""

    def __init__(self, program: str, scratch: Path, module: str) -> None:
        self.program, self.folder = TOOLS / program, scratch / "terraform" / module
        shutil.copytree(ROOT / "terraform", scratch / "terraform")
        for provider in (FIXTURES / "deploy/conda").rglob("terraform-provider-*_v*"):
            name, version = provider.name.removeprefix("terraform-provider-").split("_")[:2]
            for registry in ("registry.terraform.io", "registry.opentofu.org"):
                place = scratch / "providers" / registry / "hashicorp" / name / version.lstrip("v") / "linux_amd64"
                place.mkdir(parents=True, exist_ok=True)
                if not (place / provider.name).exists():
                    (place / provider.name).symlink_to(provider.resolve())
        self.env = {"HOME": str(scratch), "CHECKPOINT_DISABLE": "1", "AWS_EC2_METADATA_DISABLED": "true"}
        self.env["TF_CLI_CONFIG_FILE"] = os.devnull
        self("init", f"-plugin-dir={scratch / 'providers'}")

    def __call__(self, verb: str, *args: str, code: int = 0) -> str:
        return run(self.program, verb, "-no-color", *args, env=self.env, cwd=self.folder, code=code)
