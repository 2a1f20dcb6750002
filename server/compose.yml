# The server's two services. A compose project extends them and mounts the server's folder.
services:
  server:
    extends: { file: ../fedgd/deployment/container.yml, service: container }
    build: &build
      context: ..
      dockerfile: server/Dockerfile
      args: [BASE_IMAGE, TORCH_INDEX]
    restart: unless-stopped

  # Asks the server for a run, waits for it, and exits with its status.
  run:
    extends: { file: ../fedgd/deployment/container.yml, service: container }
    build: *build
    entrypoint: [python, -m, fedgd.deployment, run, /server]
    command: []
    network_mode: none
    healthcheck: { disable: true }
    restart: "no"
