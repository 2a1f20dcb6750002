# A node's service. A compose project extends it and mounts that node's folder.
services:
  # A Flower SuperNode, and the ClientApp.
  node:
    extends: { file: ../fedgd/deployment/container.yml, service: container }
    command: [node, /node]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import http.client
          supernode = http.client.HTTPConnection("127.0.0.1", 9094)
          supernode.request("GET", "/health")
          assert supernode.getresponse().status == 200
      interval: 10s
      timeout: 10s
      start_period: 5m
