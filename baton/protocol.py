"""The terms of the gRPC protocol that `proto/` cannot state."""

import hmac
from collections.abc import Iterable
from typing import Any

from baton import worker_pb2 as pb

PROTOCOL_VERSION = 4
TOKEN_HEADER = "baton-token"
WRONG_TOKEN = "wrong cluster token; give every process one BATON_CLUSTER_TOKEN"
HOST_TRANSPORT = "host"
WILDCARDS = "0.0.0.0", "::"

HEARTBEAT_S = 0.5
WORKER_SILENCE_S = 5.0
"""An orchestrator gives up on a worker that has been silent for this long, and resumes its requests elsewhere."""
ORCHESTRATOR_SILENCE_S = 30.0
"""A worker drops the legs of an orchestrator that has been silent for this long."""

GRPC_OPTIONS = (
    ("grpc.max_receive_message_length", 1 << 30),
    ("grpc.enable_http_proxy", 0),  # Cluster traffic, and the token with it, must not follow $http_proxy.
    ("grpc.so_reuseport", 0),  # A taken port must be an error.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
)


def has_token(metadata: Iterable[Any] | None, token: str) -> bool:
    given = next((value for key, value in metadata or () if key == TOKEN_HEADER), "")
    return hmac.compare_digest(str(given).encode(), token.encode())


def fingerprint_mismatch(ours: pb.Fingerprint, theirs: pb.Fingerprint) -> str:
    """Names each field that differs; empty if none does."""
    names = [field.name for field in ours.DESCRIPTOR.fields if getattr(ours, field.name) != getattr(theirs, field.name)]
    return ", ".join(f"{name} ({getattr(ours, name)} and {getattr(theirs, name)})" for name in names)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
