# What every fedgd container shares.
services:
  container:
    user: ${FEDGD_USER:-1000:1000}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
