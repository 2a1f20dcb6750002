"""The [deployment] table: what matters only when nodes are other processes."""

from typing import Annotated, Literal

from pydantic import Field

from fedgd.scenario.section import Count, Positive, Section

Port = Annotated[int, Field(strict=True, ge=1024, le=65535)]
Host = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*$", max_length=253)]


class ListedNode(Section):
    name: Annotated[str, Field(min_length=1, max_length=100)]
    """The client that this node hosts."""
    rows: Count
    """Its number of training rows, which is public."""
    path: Annotated[str, Field(min_length=1)]
    """Its table, on its own machine: absolute, or relative to the node's folder."""


class Deployment(Section):
    timeout: Positive = 60.0
    """Seconds that the server waits for a round's replies, and at the start for the last nodes."""
    wait: Positive = 180.0
    """Seconds that it waits while there are too few nodes, and for them to load their data."""
    min_nodes: Count | None = None
    """With fewer nodes than this a run waits, then stops. Left out: more than half."""
    transport: Literal["stream", "messages"] = "stream"
    """"messages" is Flower's own transport: seconds a round, but no second port."""
    host: Host | None = None
    """The server's DNS name or IPv4 address, for nodes on other machines."""
    port: Port = 9092
    """Where nodes reach Flower."""
    stream_port: Port = 9093
    """Where nodes open their streams."""
    nodes: tuple[ListedNode, ...] = ()
    """The nodes (`name`, `rows`, `path`) of a federation in which no one holds all the data."""
