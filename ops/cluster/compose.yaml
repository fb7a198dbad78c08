# Two hosts, PostgreSQL and Redis. See docs/how-to/hosting/move-to-postgresql.md.
name: tenure-cluster

x-host: &host
  build:
    context: ../..
    dockerfile: ops/Containerfile
    args:
      EXTRAS: postgres,redis
  command: ["serve", "${APP:-app:agent}", "--workers", "2"]
  environment:
    TENURE_STORE: postgresql://tenure@postgres/tenure
    PGPASSWORD: ${POSTGRES_PASSWORD:?Choose a password for the database}
    TENURE_REDIS: redis://redis
    TENURE_TOKENS: ${TENURE_TOKENS:?Make one with tenure token create --for-settings}
    # The ports are published on loopback alone. Put your TLS proxy or load balancer before them.
    TENURE_TLS_PROXY: "true"
  volumes:
    - ${APP_FOLDER:-.}:/app:ro
  depends_on:
    postgres:
      condition: service_healthy
  init: true
  restart: unless-stopped
  stop_grace_period: 35s # Above shutdown_timeout, so that running effects can finish.

services:
  host-1:
    <<: *host
    ports: ["127.0.0.1:8701:8700"]

  host-2:
    <<: *host
    ports: ["127.0.0.1:8702:8700"]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tenure
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Choose a password for the database}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host=127.0.0.1", "--username=tenure"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # It only carries messages, so it needs no volume. It is reachable by these containers alone.
  redis:
    image: redis:7
    command: ["redis-server", "--save", ""]
    restart: unless-stopped

volumes:
  postgres:
