import fedgd
from fedgd import terminal
from fedgd.data import BUILT_IN


def command() -> None:
    """List the shipped scenarios and the built-in data."""
    terminal.table("Scenarios: fedgd run NAME", fedgd.list().items())
    print()
    terminal.table("Data: --set data.source=NAME", BUILT_IN.items())
