# Four nodes train a private model on Flower's runtime:
#
#     docker compose up --build
#
# At first start `setup` runs `fedgd deploy`, which puts each side's keys and data into
# ./deployment. Each run's report lands in ./deployment/server/runs. See docs/deployment.md.
name: fedgd

x-node: &node
  extends: { file: clients/compose.yml, service: node }
  depends_on: { server: { condition: service_healthy } }

services:
  # Docker makes ./deployment for root, and only root can give it away. That is all that root does.
  hand-over:
    image: ${BASE_IMAGE:-python:3.14-slim}
    entrypoint: [chown, -R, "${FEDGD_USER:-1000:1000}", /deployment]
    user: "0:0"
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE]
    read_only: true
    network_mode: none
    volumes: [./deployment:/deployment]

  setup:
    extends: { file: server/compose.yml, service: run }
    entrypoint:
      - sh
      - -c
      - test -e /deployment/docker-compose.yml || python -m fedgd deploy containers --out /deployment
    volumes: [./deployment:/deployment]
    depends_on: { hand-over: { condition: service_completed_successfully } }

  server:
    extends: { file: server/compose.yml, service: server }
    volumes: [./deployment/server:/server:ro, ./deployment/server/runs:/server/runs]
    depends_on: { setup: { condition: service_completed_successfully } }

  run:
    extends: { file: server/compose.yml, service: run }
    volumes: [./deployment/server/runs:/server/runs]
    depends_on: [client-0, client-1, client-2, client-3]

  client-0:
    <<: *node
    volumes:
      - ./deployment/nodes/client-0:/node:ro
      - ./deployment/nodes/client-0/ledger:/node/ledger
  client-1:
    <<: *node
    volumes:
      - ./deployment/nodes/client-1:/node:ro
      - ./deployment/nodes/client-1/ledger:/node/ledger
  client-2:
    <<: *node
    volumes:
      - ./deployment/nodes/client-2:/node:ro
      - ./deployment/nodes/client-2/ledger:/node/ledger
  client-3:
    <<: *node
    volumes:
      - ./deployment/nodes/client-3:/node:ro
      - ./deployment/nodes/client-3/ledger:/node/ledger

networks:
  default: { internal: true }
