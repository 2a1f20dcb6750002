"""Flower's entry point for the server."""

from fedgd.deployment.server_app import deployed_server_app

app = deployed_server_app()
