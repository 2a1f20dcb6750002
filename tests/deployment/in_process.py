"""A deployment's own ServerApp and ClientApp logic on its real folders, with no Flower runtime."""

from types import SimpleNamespace

from flwr.app import Context, RecordDict

from fedgd.deployment import node_app
from fedgd.deployment.folders import ServerFolder
from fedgd.deployment.server_app import serve_run
from fedgd.deployment.writing import deploy
from fedgd.rounds import wire
from fedgd.rounds.grid import BasicGrid

CLINICS = {
    "rounds": 12,
    "data": {"source": "breast-cancer", "scale": "unit-rows"},
    "clients": {"count": 3},
    "privacy": {"epsilon": 2.0},
    "server": {"step": 0.5, "radius": 5.0},
}
EXACT = {
    "rounds": 3,
    "data": {"source": "breast-cancer"},
    "clients": {"count": 5, "partition": "quantity"},
    "model": {"l2": 0.01},
    # Momentum has no bound, so every path saves the last iterate.
    "server": {"optimizer": "momentum", "step": 0.5, "radius": 100.0},
}
NO_WAITING = {"deployment.wait": 0.01, "deployment.timeout": 0.01}


class InProcess(BasicGrid):
    """`absent(name)` and `tamper(request)` are for tests to replace."""

    def __init__(self, root, scenario=CLINICS, settings=None, nodes=None):
        super().__init__()
        settings = {"deployment.transport": "messages", **NO_WAITING, **(settings or {})}
        self.nodes = deploy(scenario, root, settings, nodes=nodes)
        self.server = ServerFolder(root / "server")
        self.absent, self.tamper = lambda name: False, lambda request: None
        self.round, self.replies = 0, []
        self._apps = {name: node_app.deployed_client_app() for name in self.nodes}

    def restart_nodes(self):
        self._apps = {name: node_app.deployed_client_app() for name in self.nodes}

    def get_nodes(self):
        listed = enumerate(self.nodes, 100)
        return [
            SimpleNamespace(node_id=n, name=name) for n, name in listed if not self.absent(name)
        ]

    def get_node_ids(self):
        return [node.node_id for node in self.get_nodes()]

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for request in messages:
            if request.metadata.message_type == "train":
                self.round = wire.read_train_request(request)[0]
            self.tamper(request)
            name = list(self.nodes)[request.metadata.dst_node_id - 100]
            config = {"folder": str(self.nodes[name])}
            replies.append(self._apps[name](request, Context(0, 0, config, RecordDict(), {})))
        self.replies += replies
        return replies

    def train(self, name="first"):
        return serve_run(self, self.server, self.server.runs / name, "127.0.0.1")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
