"""Compose files for a deployment. They only mount folders into the services that server/ and
clients/ define."""

from collections.abc import Mapping
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import yaml

from fedgd.scenario import Deployment

Services = dict[str, dict[str, Any]]

SERVER_NAME = "server"
"""What nodes call the server when the scenario names no host."""


def _bind(source: str, target: str, writable: bool = False) -> dict[str, Any]:
    # A missing path must be an error: Docker would make an empty folder of it.
    paths = {"source": source.replace("$", "$$"), "target": target.replace("$", "$$")}
    return {"type": "bind", **paths, "read_only": not writable, "bind": {"create_host_path": False}}


def _server(folder: str, settings: Deployment, publish: bool) -> Services:
    definitions = f"{folder}/app/server/compose.yml"
    runs = partial(_bind, f"{folder}/runs", "/server/runs", writable=True)
    server: dict[str, Any] = {
        "extends": {"file": definitions, "service": "server"},
        "volumes": [_bind(folder, "/server"), runs()],
    }
    if publish:
        server["ports"] = [f"{port}:{port}" for port in (settings.port, settings.stream_port)]
    run = {
        "extends": {"file": definitions, "service": "run"},
        "volumes": [runs()],
        "depends_on": {"server": {"condition": "service_healthy"}},
    }
    return {"server": server, "run": run}


def _node(folder: str, app: str, table: str | None) -> dict[str, Any]:
    volumes = [_bind(folder, "/node"), _bind(f"{folder}/ledger", "/node/ledger", writable=True)]
    if table and PurePosixPath(table).is_absolute():
        volumes.append(_bind(table, table))
    return {
        "extends": {"file": f"{app}/clients/compose.yml", "service": "node"},
        "volumes": volumes,
    }


def server_alone(settings: Deployment) -> str:
    return _text({"services": _server(".", settings, publish=True)})


def node_alone(settings: Deployment, table: str | None) -> str:
    node = _node(".", "./app", table)
    if settings.host is None:
        node["extra_hosts"] = [f"{SERVER_NAME}:${{SERVER_IP:?give the IP address of the server}}"]
    return _text({"services": {"node": node}})


def all_together(settings: Deployment, tables: Mapping[str, str | None]) -> str:
    """The server and every node on one machine. `tables` has each node's name and own file."""
    closed = settings.host is None
    services = _server("./server", settings, publish=not closed)
    if not closed:
        services["server"]["networks"] = {"default": {"aliases": [settings.host]}}
    for name, table in tables.items():
        node = _node(f"./nodes/{name}", "./server/app", table)
        services[name] = node | {"depends_on": {"server": {"condition": "service_healthy"}}}
        services["run"]["depends_on"][name] = {"condition": "service_started"}
    return _text({"services": services, "networks": {"default": {"internal": closed}}})


def _text(project: dict[str, Any]) -> str:
    return yaml.safe_dump(project, sort_keys=False, default_flow_style=None, width=100)
