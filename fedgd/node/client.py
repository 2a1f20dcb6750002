"""The Flower ClientApp: a node that hosts a block of clients."""

from collections.abc import Callable
from typing import Any, Protocol

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from numpy.typing import NDArray

from fedgd.randomness import Ints
from fedgd.rounds import records, wire


class Host(Protocol):
    """A Block, or something that guards one."""

    clients: range

    def answer(self, round: int, w: NDArray[Any], members: Ints | None) -> NDArray[Any]: ...


def client_app(host_of: Callable[[Context], Host], *mods: Mod) -> ClientApp:
    """It tells which clients it hosts, and their weighted sum. Nothing else can leave it."""
    app = ClientApp()

    @app.query(mods=[*mods])
    def hosting(message: Message, context: Context) -> Message:
        return Message(wire.hosting_reply(host_of(context).clients), reply_to=message)

    @app.train(mods=[*mods])
    def train(message: Message, context: Context) -> Message:
        round, w, members = wire.read_train_request(message)
        total = host_of(context).answer(round, w, members)
        return records.reply(wire.train_reply(round, total), message)

    return app
