"""An ordinary Flower app, made private by the three lines marked "fedgd".

Name `flower_app:server` and `flower_app:client` as the app's components, and give it 100 nodes.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedgd.flower import PrivacyMod, UnbiasedDescent  # fedgd

CLIENTS, ROUNDS = 100, 5
TRUTH = torch.tensor([[1.0, -2.0]])

client = ClientApp(mods=[PrivacyMod(epsilon=8.0, rounds=ROUNDS, clip=0.5)])  # fedgd
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    own = torch.Generator().manual_seed(int(context.node_config["partition-id"]))
    x = torch.randn(50, 2, generator=own)
    model = torch.nn.Linear(2, 1, bias=False)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    loss = torch.nn.functional.mse_loss(model(x), x @ TRUTH.T)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    metrics = MetricRecord({"num-examples": len(x), "loss": loss.item()})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    strategy = UnbiasedDescent(clients=CLIENTS, rounds=ROUNDS)  # fedgd
    start = ArrayRecord({"weight": torch.zeros(1, 2)})
    context.state["model"] = strategy.start(grid, start, num_rounds=ROUNDS).arrays
