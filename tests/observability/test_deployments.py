"""No container engine or init system runs here. Each file is linted, and its command is run
directly with its own settings, moved to this test's folder and to a free port on loopback."""

import asyncio
import json
import re
import shlex
import shutil
import ssl
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import kubernetes_validate
import pytest
import yaml

from tenure.host.endpoint import find_endpoint
from tenure.host.settings import Settings
from tests.protocol.hosts import ROOT, TENURE, certificates, configured_token, environment
from tests.support.servers import free_port, program
from tests.support.waiting import DEADLINE, eventually

OPS = ROOT / "ops"
IMAGE = (OPS / "Containerfile").read_text()
SHUTDOWN_TIMEOUT = Settings().shutdown_timeout


def variables_in(text):
    return dict(re.findall(r"(TENURE_\w+)=(\S+)", text))


@asynccontextmanager
async def running(arguments, variables):
    """Gives the port, and checks that SIGTERM is a clean stop."""
    shutil.copy(ROOT / "tests/observability/app.py", ".")
    shutil.copy(ROOT / "examples/refunds.py", ".")
    assert variables["TENURE_LISTEN"].endswith(":8700")
    port, home = free_port(), Path("." + variables["TENURE_HOME"])
    moved = {name: re.sub("^/", "./", value) for name, value in variables.items()}
    moved["TENURE_LISTEN"] = f"127.0.0.1:{port}"
    process = subprocess.Popen([*TENURE, *arguments], env=environment() | moved)
    try:
        await eventually(lambda: process.poll() is not None or find_endpoint(home))
        yield port
        process.terminate()
        assert await asyncio.to_thread(process.wait, DEADLINE) == 0
    finally:
        process.kill()
        process.wait()


async def answers(url, verify=False):
    async with httpx.AsyncClient(trust_env=False, verify=verify, timeout=DEADLINE) as client:

        async def ok():
            return (await client.get(url)).status_code == 200

        await eventually(ok)


def composed(file):
    line = [program("docker-compose"), "-f", file, "config", "--format", "json"]
    needed = dict.fromkeys(re.findall(r"\$\{(\w+):?\?", file.read_text()), "x")
    tokens = environment(tokens=configured_token()[1])
    return json.loads(subprocess.check_output(line, env=needed | tokens))


async def test_the_images_command_serves_and_its_user_is_not_root():
    assert re.findall(r"^USER (\d+)", IMAGE, re.MULTILINE) == ["10001"]
    copied = re.findall(r"^COPY (?!--)(.*) \S+$", IMAGE, re.MULTILINE)
    assert all((ROOT / name).exists() for name in " ".join(copied).split())
    command = json.loads(re.search(r"^CMD (.*)", IMAGE, re.MULTILINE)[1])
    async with running(command, variables_in(IMAGE)) as port:
        await answers(f"http://127.0.0.1:{port}/readyz")


@pytest.mark.parametrize(
    "file", sorted(OPS.rglob("compose.yaml")), ids=lambda file: file.parent.name
)
def test_compose_accepts_the_file(file):
    assert composed(file)["services"]


async def test_the_compose_service_passes_its_own_health_check():
    service = composed(OPS / "compose.yaml")["services"]["tenure"]
    assert int(service["stop_grace_period"].removesuffix("s")) > SHUTDOWN_TIMEOUT
    async with running(service["command"], variables_in(IMAGE) | service["environment"]) as port:
        check = [each.replace("8700", str(port)) for each in service["healthcheck"]["test"][2:]]
        direct = environment() | {"no_proxy": "*"}
        await eventually(
            lambda: not subprocess.run([sys.executable, *check], env=direct).returncode
        )


async def test_the_kubernetes_sidecar_is_valid_and_passes_its_own_probes():
    documents = list(yaml.safe_load_all((OPS / "kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)
    [sidecar] = documents[1]["spec"]["template"]["spec"]["initContainers"]
    given = {each["name"]: each.get("value") or configured_token()[1] for each in sidecar["env"]}
    for mount in sidecar["volumeMounts"]:
        Path("." + mount["mountPath"]).mkdir(parents=True)
    files, authority = certificates(Path.cwd())
    for key, file in files.items():
        shutil.copy(file, "." + given[f"TENURE_{key.upper()}"])
    async with running(sidecar["args"], variables_in(IMAGE) | given) as port:
        for name in ("startupProbe", "livenessProbe", "readinessProbe"):
            probe = sidecar[name]["httpGet"]
            url = f"{probe['scheme'].lower()}://127.0.0.1:{port}{probe['path']}"
            await answers(url, ssl.create_default_context(cafile=authority))
        assert Path("." + given["TENURE_SOCKET"]).is_socket()


async def test_systemd_accepts_the_unit_and_its_command_serves():
    unit = (OPS / "tenure.service").read_text()
    executable, *arguments = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])
    Path("tenure.service").write_text(unit.replace(executable, sys.executable))
    line = [program("systemd-analyze"), "verify", "./tenure.service"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0 and "tenure.service" not in done.stderr, done.stderr
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]) > SHUTDOWN_TIMEOUT
    async with running(arguments, variables_in(unit)) as port:
        await answers(f"http://127.0.0.1:{port}/readyz")
