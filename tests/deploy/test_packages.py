"""Each way to install Hotbed, used from a folder outside the checkout. The lab's test installs the .deb with apt."""

import os
import shlex
import subprocess
import sys

import pytest

from harness import ROOT, wait_for
from harness.deploy import readme_example, run
from harness.setup import NODE_VARIABLES


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts/dist", folder)
    run("sha256sum", "--check", "SHA256SUMS", cwd=folder)
    return folder


def run_the_readmes_example(command, folder, **variables):
    env = {**os.environ, **NODE_VARIABLES, "HOTBED_DATA_DIR": str(folder / "data"), **variables}
    up = [*command, "up", "--listen", "127.0.0.1:0", "--print-env"]
    with (folder / "exports").open("w") as exports, subprocess.Popen(up, cwd=folder, env=env, stdout=exports) as node:
        try:
            wait_for(lambda: node.poll() is not None or "E2B_DOMAIN" in (folder / "exports").read_text(), 240)
            sdk = dict(shlex.split(line)[1].split("=", 1) for line in (folder / "exports").read_text().splitlines())
            said = run(sys.executable, "-c", readme_example(), env=sdk, cwd=folder)
        finally:
            node.terminate()
    assert said.startswith("Linux ") and said.endswith("\n42\n\n") and node.returncode == 0
    return sdk


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_deb_and_the_tarball_install_the_same_files_and_run_the_readmes_example(dist, tmp_path):
    (deb,), (tarball,) = dist.glob("*.deb"), dist.glob("*.tar.gz")
    run("dpkg-deb", "--extract", deb, tmp_path / "deb")
    run("tar", "--extract", "--file", tarball, "--directory", tmp_path)
    for _ in range(2):
        run(tmp_path / tarball.name.removesuffix(".tar.gz") / "install", tmp_path / "prefix")
    installed = files(tmp_path / "prefix")
    assert installed == files(tmp_path / "deb/usr")
    assert {"share/man/man1/hotbed.1.gz", "lib/systemd/system/hotbed-runner.service"} <= set(installed)
    assert "Inst hotbed " in run("apt-get", "--simulate", "install", deb)

    # As the container image starts it.
    key, path = "e2b_" + "5" * 40, f"{tmp_path}/deb/usr/bin:{os.environ['PATH']}"
    sdk = run_the_readmes_example([ROOT / "deploy/container/entrypoint"], tmp_path, PATH=path, OPERATOR_KEY=key)
    assert sdk["E2B_API_KEY"] == key


@pytest.mark.long
@pytest.mark.timeout(7200)
def test_an_install_from_git_runs_the_readmes_example(tmp_path):
    """It builds the last commit from nothing: in a shared target folder, cargo would reuse another commit's crates."""
    install = ["cargo", "install", "--locked", "--git", f"file://{ROOT}", "--root", tmp_path, "hotbed"]
    run(*install, "--target-dir", tmp_path / "target", cwd=tmp_path)
    run_the_readmes_example([tmp_path / "bin/hotbed"], tmp_path)
