"""`hotbed auth`, completions and the manual pages."""

import json
import os
import stat
import subprocess

import pytest

from harness import HOTBED


@pytest.fixture
def hotbed(tmp_path):
    """Runs it for a user who has no E2B variable."""

    def run(*args, input="", code=0, **variables):
        env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], **variables}
        done = subprocess.run([HOTBED, *args], input=input, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    return run


def test_a_login_is_checked_kept_for_its_owner_and_used_only_where_no_variable_is(node, hotbed, tmp_path):
    file = tmp_path / ".config/hotbed/auth.toml"
    assert "hotbed auth login" in hotbed("ls", code=1)
    assert "not valid" in hotbed("auth", "login", node.url, input="e2b_0\n", code=1)
    assert node.api_key not in hotbed("auth", "login", node.api_key, code=1) and not file.exists()

    assert "as tenant default" in hotbed("auth", "login", f"{node.url}/", input=f"\ufeff {node.api_key} \r\n")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert json.loads(hotbed("auth", "status")) == {"url": node.url, "tenant": "default", "from": "login"}
    assert json.loads(hotbed("tenant", "show"))["name"] == "default"
    assert f"export E2B_API_KEY={node.api_key}\n" in hotbed("auth", "env")
    assert "E2B_API_KEY is not set" in hotbed("ls", code=1, E2B_API_URL=node.url)
    assert "E2B_API_URL is not set" in hotbed("ls", code=1, E2B_API_KEY="e2b_1")
    assert json.loads(hotbed("auth", "status", **node.env))["from"] == "variables"

    hotbed("auth", "login", node.url, input="e2b_0\n", code=1)
    file.write_text(file.read_text().replace('"\n', ' " \n'), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(hotbed("auth", "status"))["url"] == node.url
    file.write_text(f'url = "{node.url}"\nkey = {node.api_key}\n')
    refusal = hotbed("ls", code=1)
    assert "auth.toml, line 2" in refusal and node.api_key not in refusal
    assert (hotbed("auth", "logout"), hotbed("auth", "logout")) == ("Logged out.\n", "No cluster was kept.\n")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("hotbed for", "fork"), ("hotbed node dr", "drain"), ("hotbed up --metr", "--metrics-listen")],
)
def test_bash_completes_commands_and_flags(hotbed, typed, offered):
    ask = f"COMP_WORDS=({typed}); COMP_CWORD={len(typed.split()) - 1}; "
    ask += f'_hotbed hotbed {typed.split()[-1]} ""; echo "${{COMPREPLY[*]}}"'
    done = subprocess.run(
        ["bash"], input=hotbed("completions", "bash") + ask, capture_output=True, text=True, timeout=60
    )
    assert (done.stdout, done.stderr) == (f"{offered}\n", "")


def test_each_command_that_the_manual_names_has_a_page(hotbed, tmp_path):
    hotbed("man", "--into", tmp_path / "man1")
    named = [line.removesuffix("(1)").replace("\\", "") for line in hotbed("man").splitlines() if line.endswith("(1)")]
    assert "hotbed-fork" in named and "hotbed-store" not in named
    assert [name for name in named if not (tmp_path / f"man1/{name}.1").exists()] in ([], ["hotbed-help"])
    assert r"\-\-warm\-up" in (tmp_path / "man1/hotbed-fn-deploy.1").read_text()
