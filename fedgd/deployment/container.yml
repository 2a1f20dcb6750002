# What the server's containers and the nodes' share.
services:
  container:
    build:
      context: ../..
      dockerfile: fedgd/deployment/Dockerfile
      args: [BASE_IMAGE, TORCH_INDEX]
    user: ${FEDGD_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
