"""compose/kubernetes.yaml against Kubernetes' schemas, and its parts against one another."""

import copy
from pathlib import Path

import pytest
import yaml
from kubernetes_validate import utils as schemas

from grainflow_protocol.settings import host_and_port, parse_address

SERVICE, BROKER, WORKER = yaml.safe_load_all((Path(__file__).parents[2] / "compose/kubernetes.yaml").read_text())


@pytest.mark.parametrize("resource", [SERVICE, BROKER, WORKER], ids=["service", "broker", "worker"])
@pytest.mark.parametrize("version", ["1.25", schemas.latest_version()])
def test_it_fits_the_schema(resource, version):
    assert schemas.validate(resource, version, strict=True)


def test_the_schema_would_catch_a_misspelt_field():
    misspelt = copy.deepcopy(WORKER)
    misspelt["spec"]["template"]["spec"]["containers"][0]["arg"] = []
    with pytest.raises(schemas.ValidationError):
        schemas.validate(misspelt, schemas.latest_version(), strict=True)


def test_the_workers_address_leads_to_the_broker_s_port():
    [broker], [worker] = (each["spec"]["template"]["spec"]["containers"] for each in (BROKER, WORKER))
    address = next(variable["value"] for variable in worker["env"] if variable["name"] == "GRAINFLOW_ADDRESS")
    host, port = host_and_port(parse_address(address))
    [target] = [entry["targetPort"] for entry in SERVICE["spec"]["ports"] if entry["port"] == port]
    assert host == SERVICE["metadata"]["name"]
    assert {"name": target, "containerPort": port} in broker["ports"]
    assert SERVICE["spec"]["selector"] == BROKER["spec"]["template"]["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] != WORKER["spec"]["template"]["metadata"]["labels"]


def test_a_worker_has_shared_memory_and_cores_for_its_lanes():
    pod = WORKER["spec"]["template"]["spec"]
    [worker] = pod["containers"]
    [name] = [mount["name"] for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert [volume["emptyDir"]["medium"] for volume in pod["volumes"] if volume["name"] == name] == ["Memory"]
    assert int(worker["resources"]["requests"]["cpu"]) >= 3 * int(worker["resources"]["limits"]["nvidia.com/gpu"])
    assert "cpu" not in worker["resources"]["limits"]
