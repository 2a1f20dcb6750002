"""The verb `deploy`: a compose project for a scenario, with a folder for each machine."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from fedgd.data import load_federation
from fedgd.data.federation import Federation
from fedgd.data.nodes import load_server
from fedgd.deployment import compose
from fedgd.deployment.folders import Member, NodeFolder, NodeSettings, Roster, ServerFolder, Terms
from fedgd.deployment.frames import MAX_NODES
from fedgd.deployment.guard import deployed, deployed_plan, protection, uses_per_round
from fedgd.deployment.keys import node_identity, server_identity
from fedgd.deployment.ledger import largest_epsilon
from fedgd.deployment.partitions import deal, rows_of
from fedgd.deployment.stored import moved_model, write_facts, write_rows
from fedgd.errors import InputError
from fedgd.planning import Plan
from fedgd.scenario import Model, Scenario
from fedgd.scenario.built_in import built_in_name
from fedgd.scenario.files import Source, as_values, linked, load_scenario, to_toml

COMPOSE_FILE = "docker-compose.yml"
PACKAGE = Path(__file__).parents[1]
PROJECT = Path("deployment", "project")
SOURCES = (
    "**/*.py", "py.typed", "**/templates/*.html", "scenarios/**/*.toml",
    "deployment/Dockerfile", "deployment/*.yml", "deployment/project/*.toml",
    "deployment/project/*.txt", "deployment/project/*/app.py", "deployment/project/*/*.yml",
)  # fmt: skip
"""What is copied of the package. In a checkout, a user's data may lie beside these."""
USUAL_NODES = 32
"""With more clients than this, one container for each has to be asked for."""


def deploy(
    scenario: Source,
    out: str | os.PathLike[str],
    set: Mapping[str, Any] | None = None,
    *,
    nodes: int | None = None,
) -> dict[str, Path]:
    """Write a compose project into `out`, and return each node's folder by its name.

    `nodes` deals the clients out in that many blocks.
    """
    loaded, root = deployed(load_scenario(scenario, set)), Path(out)
    # Docker makes the empty folders that it is asked to mount.
    if root.is_file() or any(path.is_file() for path in root.rglob("*")):
        raise InputError(f"{root} already has files, which may be keys and ledgers; choose another")
    linked(*PROJECT.parts, "server")
    _check_model_can_travel(loaded.model)
    listed = loaded.deployment.nodes
    if listed and nodes not in (None, len(listed)):
        raise InputError("--nodes deals out a simulation's clients; this scenario lists its nodes")
    plan, federation = plan_deployment(loaded := _without_default_test_rows(loaded))
    members = _members(federation.facts.clients, _blocks(federation, len(listed) or nodes))
    if (loaded.deployment.min_nodes or 0) > len(members):
        raise InputError(f"deployment.min_nodes is more than the {len(members)} nodes")

    scenario_text = to_toml(moved_model(loaded, Path()))

    host, server = loaded.deployment.host, ServerFolder(root / "server")
    tls = server_identity(dict.fromkeys([compose.SERVER_NAME, "127.0.0.1", host or "127.0.0.1"]))
    _write_shared(server, loaded, federation, tls.public, tls.private)
    server.runs.mkdir(exist_ok=True)
    write_rows(server.rows, federation.test)
    _write(server.scenario, scenario_text)
    _write(server.roster, tomli_w.dumps(as_values(Roster(nodes=tuple(members)))))
    _write(server.path / COMPOSE_FILE, compose.server_alone(loaded.deployment))

    tables = {m.name: listed[m.first_client].path if listed else None for m in members}
    for member in members:
        node, identity = NodeFolder(root / "nodes" / member.name), node_identity()
        _write_shared(node, loaded, federation, tls.public, identity.private)
        server.public_key(member.name).write_bytes(identity.public)
        node.ledger.parent.mkdir(exist_ok=True)
        if not listed:
            write_rows(node.rows, rows_of(federation, member.hosted))
        _write(node.settings_file, _settings_text(plan, member, tables[member.name]))
        _write(node.path / COMPOSE_FILE, compose.node_alone(loaded.deployment, tables[member.name]))

    _write(root / ".env", f"FEDGD_USER={_owner()}\n")
    _write(root / ".gitignore", "# Keys, data and ledgers\n*\n")
    _write(root / COMPOSE_FILE, compose.all_together(loaded.deployment, tables))
    if _is_root():
        user, group = map(int, _owner().split(":"))
        for path in (root, *root.rglob("*")):
            os.chown(path, user, group)
    return {member.name: root / "nodes" / member.name for member in members}


def _check_model_can_travel(model: Model) -> None:
    for key, code in (("name", model.name), ("loss", model.loss)):
        if not isinstance(code, str | None):
            raise InputError(
                f'a Python object cannot be deployed; give model.{key} as "file.py:name"'
            )
    files = {file for file, _ in model.code_files.values()}
    if len({file.name for file in files}) < len(files):
        raise InputError("the files of model.name and model.loss need different names")


def _without_default_test_rows(scenario: Scenario) -> Scenario:
    """Test rows go to the server as they are, so a private run has only those it asks for."""
    data = scenario.data
    chosen = (data.test, data.split_column, data.test_fraction) != (None, None, None)
    if scenario.privacy is None or chosen or built_in_name(data.source):
        return scenario
    return scenario.model_copy(update={"data": data.model_copy(update={"test_fraction": 0.0})})


def _is_root() -> bool:
    return hasattr(os, "getuid") and os.getuid() == 0


def _owner() -> str:
    """The uid:gid that the containers run as: the caller's, unless that is root."""
    return "1000:1000" if _is_root() or os.name != "posix" else f"{os.getuid()}:{os.getgid()}"


def plan_deployment(scenario: Scenario) -> tuple[Plan, Federation]:
    """Where the scenario lists its nodes, no training row is read."""
    sizes = {node.name: node.rows for node in scenario.deployment.nodes}
    if len(sizes) < len(scenario.deployment.nodes):
        raise InputError("deployment.nodes has a name twice")
    federation = load_server(scenario, sizes) if sizes else load_federation(scenario)
    return deployed_plan(scenario, federation.facts), federation


def _blocks(federation: Federation, nodes: int | None) -> list[range]:
    clients = len(federation.facts.sizes)
    if nodes is None and clients > USUAL_NODES:
        raise InputError(
            f"{clients:,} clients would take as many containers; say how many to deal them to, "
            "such as --nodes 4"
        )
    if nodes is not None and not 1 <= nodes <= min(clients, MAX_NODES):
        raise InputError(f"the number of nodes must be from 1 to {min(clients, MAX_NODES):,}")
    return deal(federation.facts.sizes, nodes or clients)


def _members(clients: Sequence[str], blocks: list[range]) -> list[Member]:
    """A node has its client's name, if that can be made the name of a folder and a service."""
    names = ["-".join(re.findall("[a-z0-9]+", clients[block.start].lower())) for block in blocks]
    usable = {name for name in names if re.fullmatch("[a-z].{0,39}", name)} - {"server", "run"}
    if len(usable) < len(clients):
        names = [f"node-{number}" for number in range(1, len(blocks) + 1)]
    return [
        Member(name=name, first_client=block.start, clients=len(block))
        for name, block in zip(names, blocks, strict=True)
    ]


def _terms(plan: Plan, member: Member) -> Terms:
    """Just what the scenario asks for, once."""
    privacy = protection(plan)
    if privacy is None:
        return Terms(no_privacy=True, budget_per_run=plan.facts.public)
    uses = [(r, n * privacy.cap) for r, n in uses_per_round(privacy, member.hosted).items()]
    target = privacy.terms.epsilon if privacy.terms.noise_multiplier is None else None
    return Terms(
        epsilon=max(target or 0, largest_epsilon(uses, privacy.account.delta)),
        delta=privacy.account.delta,
        unit=privacy.terms.unit,
        min_noise_multiplier=privacy.account.release.multiplier,
        central_noise=privacy.terms.trust == "central",
        budget_per_run=plan.facts.public,
    )


def _settings_text(plan: Plan, member: Member, table: str | None) -> str:
    scenario = plan.scenario
    data = scenario.data.model_copy(update={"source": table, "test": None}) if table else None
    settings = NodeSettings(
        **dict(member),
        server=scenario.deployment.host or compose.SERVER_NAME,
        port=scenario.deployment.port,
        terms=_terms(plan, member),
        data=data,
    )
    values = as_values(settings)
    terms, own_data = values.pop("terms"), values.pop("data", None)
    explained = [
        f"# {Terms.model_fields[key].description}\n{tomli_w.dumps({key: value})}"
        for key, value in terms.items()
    ]
    return "\n".join(
        [
            tomli_w.dumps(values),
            "# This node's owner decides these, and the server cannot change them.\n[terms]",
            "".join(explained),
            tomli_w.dumps({"data": own_data}) if own_data else "",
        ]
    )


def _write_shared(
    folder: ServerFolder | NodeFolder,
    scenario: Scenario,
    federation: Federation,
    certificate: bytes,
    key: bytes,
) -> None:
    """What every machine has."""
    folder.key.parent.mkdir(parents=True, exist_ok=True)
    folder.key.touch(0o600)
    folder.key.write_bytes(key)
    folder.certificate.write_bytes(certificate)
    write_facts(folder.facts, scenario, federation)
    _write(folder.path / ".env", f"FEDGD_USER={_owner()}\n")
    for file, _ in scenario.model.code_files.values():
        shutil.copyfile(file, folder.path / file.name)
    # The images are built from the very fedgd that planned the run.
    for file in _sources():
        places = [folder.app / "fedgd" / file]
        # As in a checkout, the project's files and the scenarios also stand beside the package.
        if file.is_relative_to(PROJECT):
            places.append(folder.app / file.relative_to(PROJECT))
        elif file.is_relative_to("scenarios"):
            places.append(folder.app / file)
        for place in places:
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(PACKAGE / file, place)
    _write(folder.app / "README.md", "The source of this folder's images, and its Flower app.\n")


def _sources() -> set[Path]:
    found = {file.relative_to(PACKAGE) for pattern in SOURCES for file in PACKAGE.glob(pattern)}
    return {file for file in found if file.parts[0] != "scenarios" or file.suffix == ".toml"}


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
