import fedgd
from fedgd import terminal


def command() -> None:
    """List the shipped scenarios and the built-in data."""
    from fedgd.scenario.built_in import BUILT_IN
    from fedgd.scenario.files import load_scenario

    titles = fedgd.list()
    studies = {name: titles.pop(name) for name in [*titles] if load_scenario(name).sweep}
    for heading, listed in (("Scenarios: fedgd run", titles), ("Studies: fedgd sweep", studies)):
        terminal.table(f"{heading} NAME", listed.items())
        print()
    terminal.table("Data: --set data.source=NAME", BUILT_IN.items())
