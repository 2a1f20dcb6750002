# The server's two services. A compose project extends them and mounts the server's folder.
services:
  # A Flower SuperLink behind its gate, and the ServerApp.
  server:
    extends: { file: ../fedgd/deployment/container.yml, service: container }
    command: [server, /server]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          # Through the gate, which answers 502 for a SuperLink that is down.
          import http.client, pathlib, ssl
          port = int(pathlib.Path("/tmp/flwr/port").read_text())
          trusted = ssl.create_default_context(cafile="/server/keys/server.crt")
          gate = http.client.HTTPSConnection("127.0.0.1", port, context=trusted)
          gate.request("POST", "/v1/fleet/none")
          assert gate.getresponse().status == 404
      interval: 3s
      timeout: 10s
      start_period: 5m

  # Asks the server for a run, shows its progress, and exits with its status.
  run:
    extends: { file: ../fedgd/deployment/container.yml, service: container }
    entrypoint: [python, -m, fedgd.deployment, run, /server]
    network_mode: none
