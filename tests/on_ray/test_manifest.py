"""No Kubernetes runs here, so the manifest is held against its schemas and Tenure's settings."""

import kubernetes_validate
import yaml

from tenure.host.settings import PREFIX, load_settings
from tests.protocol.hosts import ROOT

CLUSTER, GATEWAYS, *OTHERS = yaml.safe_load_all((ROOT / "ops" / "kuberay.yaml").read_text())


def test_every_object_and_pod_is_valid():
    groups = CLUSTER["spec"]["headGroupSpec"], *CLUSTER["spec"]["workerGroupSpecs"]
    pods = [{"apiVersion": "v1", "kind": "Pod"} | group["template"] for group in groups]
    for document in (*pods, GATEWAYS, *OTHERS):
        document["metadata"].setdefault("name", "pod")
        kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)


def test_the_gateway_s_settings_name_the_cluster_s_head(monkeypatch):
    [container] = GATEWAYS["spec"]["template"]["spec"]["containers"]
    for each in container["env"]:
        if each["name"].startswith(PREFIX):
            monkeypatch.setenv(each["name"], each.get("value", "secret"))
    settings = load_settings()
    assert settings.backend == "ray"
    assert settings.ray_address == f"{CLUSTER['metadata']['name']}-head-svc:6379"
