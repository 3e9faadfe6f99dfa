import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from baton import keys
from tests import models
from tests.cluster import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _no_keys_of_the_user(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    for variable in (keys.API_KEY, keys.METRICS_KEY, keys.ADMIN_KEY, keys.CLUSTER_TOKEN):
        os.environ.pop(variable, None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    folder = tmp_path_factory.mktemp("tiny")
    models.build(folder)
    return folder


@pytest.fixture(scope="session")
def _tiny_cluster(tiny):
    with Cluster(tiny) as cluster:
        yield cluster


@pytest.fixture
def cluster(_tiny_cluster):
    """A shared cluster of the tiny model, with default settings. It is audited after each test."""
    yield _tiny_cluster
    _tiny_cluster.audit()


@pytest.fixture(scope="session")
def _smol_cluster():
    with Cluster(models.SMOL) as cluster:
        yield cluster


@pytest.fixture
def smol(_smol_cluster):
    """The same, of a real model."""
    yield _smol_cluster
    _smol_cluster.audit()


@pytest.fixture
def data():
    if "BATON_TEST_DATA" not in os.environ:
        pytest.skip("BATON_TEST_DATA does not name a folder of outside data")
    return Path(os.environ["BATON_TEST_DATA"])
