# A node's service. A compose project extends it and mounts that node's folder.
services:
  node:
    extends: { file: ../fedgd/deployment/container.yml, service: container }
    build:
      context: ..
      dockerfile: clients/Dockerfile
      args: [BASE_IMAGE, TORCH_INDEX]
    restart: unless-stopped
