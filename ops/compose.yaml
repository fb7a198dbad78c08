# One host on SQLite, serving examples/refunds.py. See docs/how-to/hosting/deploy.md.
name: tenure

services:
  tenure:
    build:
      context: ..
      dockerfile: ops/Containerfile
    command: [serve, "refunds.py:support", --workers, "2"]
    environment:
      TENURE_TOKENS: ${TENURE_TOKENS:?Make one with tenure token create --for-settings}
      # The port is published on loopback only. Put a TLS proxy in front before you widen that.
      TENURE_TLS_PROXY: "true"
      TENURE_ALLOWED_HOSTS: tenure
    ports: ["127.0.0.1:8700:8700"]
    volumes:
      - data:/data
      - ../examples:/app:ro
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8700/readyz", timeout=3)
      interval: 10s
      timeout: 5s
      start_period: 30s
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 40s # Longer than shutdown_timeout.

volumes:
  data:
