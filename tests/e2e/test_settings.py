"""The settings and `hotbed env`, through the real binary. No test here needs a VM."""

import os
import shlex
import subprocess

import pytest

from harness import HOTBED, ROOT

NOBODY = 65534


def hotbed(*args, env=None, **options):
    variables = {**os.environ, **(env or {})}
    return subprocess.run([HOTBED, *args], env=variables, capture_output=True, text=True, timeout=60, **options)


def data_dir(path, key, endpoint="http://127.0.0.1:8080"):
    """What `hotbed up` leaves for `hotbed env`. The key tells which folder was read."""
    path.mkdir()
    (path / "endpoint").write_text(f"{endpoint}\n")
    (path / "api-key").write_text(f"{key}\n")
    return path


def exported(done):
    assert done.returncode == 0, done.stderr
    return dict(shlex.split(line)[1].split("=", 1) for line in done.stdout.splitlines())


def refusal(done):
    assert (done.returncode, done.stdout) == (1, "")
    return done.stderr


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path):
    for name in ["named", "file", "variable", "flag"]:
        (tmp_path / f"{name}.toml").write_text(f'data_dir = "{data_dir(tmp_path / name, name)}"')
    env = {"HOTBED_CONFIG": str(tmp_path / "named.toml")}
    args = ["env"]

    def winner():
        return exported(hotbed(*args, env=env, cwd=tmp_path))["E2B_API_KEY"]

    assert winner() == "named"
    args += ["--config", "file.toml"]
    assert winner() == "file"
    env["HOTBED_DATA_DIR"] = "variable"
    assert winner() == "variable"
    args += ["--data-dir", "flag"]
    assert winner() == "flag"


def test_the_shipped_file_loads_after_notepad_has_saved_it(tmp_path):
    text = (ROOT / "hotbed.toml").read_text().replace("/var/lib/hotbed", str(data_dir(tmp_path / "d", "key")))
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert exported(hotbed("env", "--config", tmp_path / "c.toml"))["E2B_API_KEY"] == "key"


@pytest.mark.parametrize(
    ("config", "env", "flags", "expected"),
    [
        ("[guest]\nvcpu = 1", {}, [], 'c.toml, line 2: unknown key "guest.vcpu"; did you mean "vcpus"?'),
        ("[guest]\n\nvcpus = 'two'", {}, [], "c.toml, line 3: wrong value for guest.vcpus"),
        ("[guest", {}, [], "c.toml, line 1: not valid TOML"),
        ("", {"HOTBED_VMM": "qemu"}, [], "HOTBED_VMM: unknown variable; did you mean HOTBED_RUNNER_VMM?"),
        ("", {"HOTBED_EDGE_THREADS": "-1"}, [], "HOTBED_EDGE_THREADS: wrong value for edge.threads"),
        ("", {}, ["--vmm", "xen"], "--vmm: wrong value for runner.vmm"),
        (None, {}, [], "cannot read the settings file c.toml: No such file"),
    ],
)
def test_a_node_with_bad_settings_names_the_cause_and_touches_nothing(tmp_path, config, env, flags, expected):
    if config is not None:
        (tmp_path / "c.toml").write_text(config)
    done = hotbed(
        "up", "--config", "c.toml", "--data-dir", "d", "--listen", "127.0.0.1:0", *flags, env=env, cwd=tmp_path
    )
    assert expected in refusal(done)
    assert not (tmp_path / "d").exists()


def test_env_prints_lines_that_a_shell_reads_back_exactly(tmp_path):
    key = "it's $(echo not) run"
    lines = hotbed("env", "--data-dir", data_dir(tmp_path / "d", key, "http://0.0.0.0:8123")).stdout
    script = f"{lines}printenv E2B_API_URL E2B_SANDBOX_URL E2B_API_KEY E2B_DOMAIN"
    values = subprocess.run(["/bin/sh", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()
    assert values == ["http://127.0.0.1:8123", "http://127.0.0.1:8123", key, "localhost:8123"]


def test_env_says_when_no_node_was_started_there(tmp_path):
    assert f"no node has been started in {tmp_path}" in refusal(hotbed("env", "--data-dir", tmp_path))


def test_env_suggests_sudo_to_a_user_who_may_not_read_the_key(tmp_path):
    tmp_path.chmod(0o700)
    done = hotbed("env", "--data-dir", data_dir(tmp_path / "d", "key"), user=NOBODY, group=NOBODY, cwd="/")
    assert "permission denied" in refusal(done)
    assert f"sudo hotbed env --data-dir {tmp_path}/d" in done.stderr
