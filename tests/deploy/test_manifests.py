"""The Terraform modules, the Kubernetes manifests and the Compose stack, before the programs that would run them."""

import contextlib
import json
import re
import subprocess

import pytest

from harness import HOTBED, ROOT, host, wait_for
from harness.deploy import TOOLS, Terraform, run

SECRET = "0" * 64


@pytest.mark.parametrize("program", ["tofu", "terraform"])
def test_the_aws_module_is_valid_and_passes_its_tests_with_a_mocked_provider(program, tmp_path):
    terraform = Terraform(program, tmp_path, "aws")
    terraform("validate")
    assert "3 passed, 0 failed" in terraform("test")


def test_the_modules_are_formatted_and_pass_tflint(tmp_path):
    run(TOOLS / "tofu", "fmt", "-check", "-diff", "-recursive", ROOT / "terraform")
    for module in ("ssh", "aws"):
        run(
            TOOLS / "tflint",
            f"--chdir={ROOT / 'terraform' / module}",
            env={"HOME": str(tmp_path), "TFLINT_DISABLE_VERSION_CHECK": "1"},
        )


def check_settings(args, variables, tmp_path):
    """The settings and flags of a container are ones that the binary takes."""
    assert run(HOTBED, *args, "--help").startswith("Run only")
    said = run(HOTBED, "env", "--data-dir", tmp_path / "none", env=variables, code=1)
    assert "no node has been started" in said, variables


def test_compose_accepts_the_stack_and_hotbed_its_settings(tmp_path):
    config = [TOOLS / "docker-compose", "--file", ROOT / "deploy/compose/compose.yaml", "config", "--format", "json"]
    assert "see docs/containers.md" in run(*config, code=1)
    secrets = {"CLUSTER_TOKEN": SECRET, "SECRET_KEY": SECRET, "PASSWORD": "word", "API_KEY": "e2b_0"}
    services = json.loads(run(*config, env=secrets))["services"].values()
    roles = [service for service in services if service["image"] == "hotbed"]
    assert sorted(role["command"][0] for role in roles) == ["edge"] * 2 + ["pool-manager"] * 2 + ["runner"] * 3
    managers = ",".join(role["command"][2] for role in roles if role["command"][0] == "pool-manager")
    for role in roles:
        assert role["command"][2].split(":")[0] in ("0.0.0.0", role["networks"]["cluster"]["ipv4_address"])
        assert role["environment"]["HOTBED_POOL_MANAGERS"] == managers
        check_settings(role["command"], role["environment"], tmp_path)


@pytest.fixture
def kubectl(tmp_path):
    """Of a real API server, which has no nodes."""
    etcd, peers, port = host.free_ports(3)
    run("openssl", "genrsa", "-out", tmp_path / "accounts.key", "2048")
    (tmp_path / "tokens").write_text("sesame,admin,1,system:masters\n")
    clients = f"http://127.0.0.1:{etcd}"
    store = [
        "etcd",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
    ]
    server = [
        "kube-apiserver",
        f"--etcd-servers={clients}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--cert-dir=.",
    ]
    server += [
        "--advertise-address=192.0.2.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
    ]
    server += ["--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"]
    server += ["--service-account-issuer=test", "--token-auth-file=tokens", "--allow-privileged"]
    command = [TOOLS / "kubectl", f"--server=https://127.0.0.1:{port}", "--insecure-skip-tls-verify", "--token=sesame"]
    command += [f"--cache-dir={tmp_path}", "--kubeconfig=/dev/null"]
    with contextlib.ExitStack() as stack:
        for program, *flags in (store, server):
            log = stack.enter_context((tmp_path / f"{program}.log").open("w"))
            started = stack.enter_context(
                subprocess.Popen([TOOLS / program, *flags], cwd=tmp_path, stdout=log, stderr=log)
            )
            stack.callback(started.kill)
        wait_for(lambda: subprocess.run([*command, "get", "--raw=/readyz"], capture_output=True).returncode == 0, 180)
        yield lambda *args, **options: run(*command, *args, **options)


def test_a_real_api_server_accepts_the_manifests_and_their_pods(kubectl, tmp_path):
    kubectl("apply", "--warnings-as-errors", "--validate=strict", "--kustomize", ROOT / "deploy/kubernetes")
    kubectl("--namespace=hotbed", "create", "serviceaccount", "default")
    kinds = json.loads(kubectl("--namespace=hotbed", "get", "deployments,daemonsets,configmaps", "--output=json"))[
        "items"
    ]
    (settings,) = (it["data"] for it in kinds if it["metadata"]["name"].startswith("settings-"))
    pods = {it["metadata"]["name"]: it["spec"]["template"] for it in kinds if it["kind"] != "ConfigMap"}
    assert set(pods) == {"edge", "pool-manager", "runner"}

    kubectl("label", "--overwrite", "namespace", "hotbed", "pod-security.kubernetes.io/enforce=restricted")
    for name, pod in pods.items():
        (tmp_path / "pod.json").write_text(
            json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod["spec"]})
        )
        said = kubectl("--namespace=hotbed", "create", "--filename", tmp_path / "pod.json", code=int(name == "runner"))
        assert ("violates PodSecurity" in said) == (name == "runner")

        (container,) = pod["spec"]["containers"]
        given = {
            it["name"]: it.get("value", "postgres://h/d" if "URL" in it["name"] else SECRET) for it in container["env"]
        }
        variables = {key: re.sub(r"\$\(\w+\)", "10.0.0.7", value) for key, value in (settings | given).items()}
        check_settings(container["args"], variables, tmp_path)
    drain_s = next(it["value"] for it in pods["runner"]["spec"]["containers"][0]["env"] if "DRAIN" in it["name"])
    assert 0 < int(drain_s) < pods["runner"]["spec"]["terminationGracePeriodSeconds"]
