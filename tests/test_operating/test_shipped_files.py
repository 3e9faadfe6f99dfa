"""What can be checked of cluster.yaml, deploy/ and the config reference without the machines that they are for."""

import re
import subprocess

import pytest
import yaml

from baton.config.reader import read_config
from baton.config.reference import with_reference
from baton.config.schema import ROLES
from tests.test_baton_cli.launch import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "deploy/configs").iterdir()), ids=lambda path: path.stem)
def test_each_config_is_read_without_a_note_and_those_for_gpus_insist_on_cuda(path):
    config, notes = read_config(path)
    assert (bool(config.model), notes) == (True, [])
    assert (config.device == "cuda") == any("GPU" in config.servers(role).resources for role in ROLES)


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/aws.yaml", "deploy/kuberay.yaml"])
def test_each_cluster_offers_the_resources_that_its_config_asks_for(name):
    text = (ROOT / name).read_text()
    (served,) = set(re.findall(r"deploy/configs/\S+\.yaml", text))
    offered = re.findall(r'deploy/node (?:head|worker) (\w+)|(\w+)(?:\\")?: 1\}', text)
    assert {*read_config(ROOT / served)[0].generation_servers.resources} - {"GPU"} == {"generation"}
    assert {*read_config(ROOT / served)[0].context_servers.resources} - {"GPU"} == {"context"}
    assert {*map("".join, offered)} >= {*ROLES} and all(yaml.safe_load_all(text))


@pytest.mark.parametrize("name", ["cluster.yaml", "deploy/aws.yaml"])
def test_the_ray_up_files_fit_rays_schema(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    cluster = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(cluster)
    assert cluster["auth_mode"] == "token"
    with pytest.raises(Exception, match="surprise"):
        validate_config(cluster | {"surprise": 1})


def test_the_pods_and_the_service_fit_the_schema_of_kubernetes():
    from kubernetes_validate import ValidationError, validate

    cluster, service = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    for manifest in [service, *({"apiVersion": "v1", "kind": "Pod"} | group["template"] for group in groups)]:
        validate(manifest, "1.34", strict=True)
    with pytest.raises(ValidationError):
        validate(service | {"spec": {"prots": []}}, "1.34", strict=True)


def test_secrets_reach_the_shell_as_they_were_written(tmp_path):
    (tmp_path / "deploy").mkdir()
    (node := tmp_path / "deploy/node").write_bytes((ROOT / "deploy/node").read_bytes())
    key = "a$(touch ran) 'b\"=`c`\\"
    (tmp_path / "deploy/secrets.env").write_text(f"\ufeffBATON_API_KEY={key}\r\n# A comment\nBATON_ADMIN_KEY=last")
    script = f'eval "$(bash {node} env)" && printenv BATON_API_KEY BATON_ADMIN_KEY'
    assert subprocess.check_output(["bash", "-c", script], text=True, cwd=tmp_path) == f"{key}\nlast\n"


def test_the_config_reference_is_what_make_docs_writes_and_explains_every_key():
    page = (ROOT / "docs/config.md").read_text()
    assert page == with_reference(page)
    assert not re.search(r"\|  \|\n", page)
