"""Flower's entry point for a node."""

from fedgd.deployment.node_app import deployed_client_app

app = deployed_client_app()
