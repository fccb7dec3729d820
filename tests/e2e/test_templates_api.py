"""Tags, lists, publishing and deletion, through E2B's own clients. The pool manager's tests cover races and faults."""

import json
import secrets
import shutil
import ssl

import httpx
import pytest
from e2b import Sandbox, SandboxException, Template, TemplateException

from harness import ROOT, SLOWDOWN, TARGET, ports

MODULES = TARGET / "js/node_modules"


@pytest.fixture
def tenant(node):
    """Makes tenants, so that no other test's templates are in their lists. Gives each one's name and key."""
    names = []

    def make():
        names.append(f"t-{secrets.token_hex(4)}")
        node.http.post("/tenants", json={"name": names[-1]}).raise_for_status()
        return names[-1], node.http.post("/keys", json={"tenant": names[-1]}).json()["key"]

    yield make
    for name in names:
        node.http.delete(f"/tenants/{name}?force=true").raise_for_status()


def read(template, path, key):
    with Sandbox.create(template, timeout=300 * SLOWDOWN, api_key=key) as sandbox:
        return sandbox.files.read(path)


@pytest.mark.sdk
def test_tags_pick_builds_and_a_deletion_takes_them_all(node, tenant, tmp_path):
    _, key = tenant()

    def tags():
        return {tag.tag: tag.build_id for tag in Template.get_tags("app", api_key=key)}

    # Larger than any other request may be.
    (tmp_path / "note").write_text(note := secrets.token_hex(2 << 20))
    template = Template(file_context_path=tmp_path).from_base_image().copy("note", "note")
    first = Template.build(template, "App:v1", tags=["stable"], api_key=key)
    second = Template.build(Template().from_template("base"), "app", memory_mb=512, api_key=key)
    assert first.template_id == second.template_id
    assert tags() == {"v1": first.build_id, "stable": first.build_id, "default": second.build_id}

    assert Template.assign_tags("app:v1", "default", api_key=key).build_id == first.build_id
    Template.remove_tags("app", ["stable", "v1"], api_key=key)
    with pytest.raises(TemplateException, match="cannot be removed"):
        Template.remove_tags("app", "default", api_key=key)
    assert tags() == {"default": first.build_id}
    names = ("app", "app:v1", f"app:{second.build_id}")
    assert [Template.exists(name, api_key=key) for name in names] == [True, False, True]
    assert not Template.exists("app")
    assert read("app", "note", key) == note

    # The oldest SDK has no calls for these.
    if hasattr(Template, "list_builds"):
        assert [listed.names for listed in Template.list(api_key=key).next_items()] == [["app"], ["base"]]
        pages = Template.list_builds("app", limit=1, api_key=key)
        builds = [(build.build_id, build.tags) for _ in range(2) for build in pages.next_items()]
        assert builds == [(second.build_id, []), (first.build_id, ["default"])]
        assert not pages.has_next
        info = Template.get_info("app", api_key=key)
        assert (info.default_build.build_id, info.build_count, info.spawn_count) == (first.build_id, 2, 1)

    delete = getattr(Template, "delete", Sandbox.delete_snapshot)
    assert [delete("app", api_key=key) for _ in range(2)] == [True, False]
    assert not any(Template.exists(name, api_key=key) for name in names)


def test_e2bs_cli_creates_lists_publishes_and_deletes_a_template(node, tenant, tmp_path):
    (owner, key), (_, other) = tenant(), tenant()

    def e2b(*args, key=key, code=0):
        done = node.run(
            "env", f"E2B_API_KEY={key}", TARGET / "node-20/bin/node", MODULES / ".bin/e2b", "template", *args
        )
        assert done.returncode == code, (done.stdout + done.stderr).decode()
        return (done.stdout + done.stderr).decode()

    def listed():
        entries = json.loads(e2b("list", "--format", "json"))
        return [(entry["aliases"], entry["public"], entry["memoryMB"]) for entry in entries[1:]]

    (tmp_path / "note").write_text("shared")
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nCOPY note /srv/\nRUN echo made-$((6 * 7))\n")
    assert "made-42" in e2b("create", "tool", "--path", tmp_path, "--memory-mb", "512")
    assert listed() == [(["tool"], False, 512)]

    assert f"{owner}/tool" in e2b("publish", "--yes", "tool")
    assert read(f"{owner}/tool", "/srv/note", other) == "shared"
    assert "another tenant's" in e2b("delete", "--yes", f"{owner}/tool", key=other, code=1)
    e2b("unpublish", "--yes", "tool")
    with pytest.raises(SandboxException, match="not found"):
        read(f"{owner}/tool", "/srv/note", other)

    e2b("delete", "--yes", "tool")
    assert listed() == []


def test_an_upload_link_leads_back_through_an_edge_with_tls(node, tenant, tmp_path):
    (owner, key), digest, archive = tenant(), "a" * 64, secrets.token_bytes(8 << 20)
    with ports.edge(node, tmp_path) as edge:
        edge.start("--local-ca")
        api, context = edge.env()["E2B_API_URL"], ssl.create_default_context(cafile=edge.env()["SSL_CERT_FILE"])
        with httpx.Client(base_url=api, verify=context, http2=True, timeout=ports.PATIENCE) as web:
            web.post("/v3/templates", json={"name": "app"}, headers={"X-API-Key": key}).raise_for_status()
            url = web.get(f"/templates/app/files/{digest}", headers={"X-API-Key": key}).json()["url"]
            assert url.startswith(f"{api}/uploads/") and url.startswith("https://")
            assert web.put(url.replace("expires=", "expires=1"), content=archive).status_code == 401
            assert web.put(url, content=archive).status_code == 200
    assert (node.data_dir / "uploads" / owner / digest).read_bytes() == archive


def test_the_js_sdk_builds_a_template(node, tenant, tmp_path):
    (tmp_path / "node_modules").mkdir()
    (tmp_path / "node_modules/e2b").symlink_to(MODULES / "e2b-newest")
    script = shutil.copy(ROOT / "tests/js/template.test.mjs", tmp_path)
    runtime = (TARGET / "node-22/bin/node", "--test-reporter=tap")
    done = node.run("env", "-C", tmp_path, f"E2B_API_KEY={tenant()[1]}", *runtime, script)
    assert (done.returncode, b"\n# pass 1\n" in done.stdout) == (0, True), (done.stdout + done.stderr).decode()
