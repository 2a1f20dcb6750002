"""The [deployment] table: what matters only when nodes are other processes."""

from fedgd.scenario.section import Positive, Section


class Deployment(Section):
    timeout: Positive = 60.0
    """Seconds that the server waits for a round's replies."""
