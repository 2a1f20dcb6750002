"""The verb `list`."""

from fedgd.scenario.files import load_scenario, shipped


def list() -> dict[str, str]:
    """The shipped scenarios: each name with its title."""
    return {name: load_scenario(path).title or "" for name, path in shipped().items()}
