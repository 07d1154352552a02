# POSTGRES_PASSWORD=... docker compose [--profile emulator] up --build
# See docs/deployment.md.
name: rollout

x-rollout: &rollout
  build: .
  image: rollout:local
  environment:
    ROLLOUT_DATABASE: postgresql://rollout:${POSTGRES_PASSWORD:?letters and digits}@postgres:5432/rollout
    ROLLOUT_TEMPORAL__ADDRESS: temporal:7233
    ROLLOUT_TEMPORAL__UI: ${TEMPORAL_UI:-http://127.0.0.1:8233}
  volumes: [home:/var/lib/rollout]

services:
  postgres:
    image: postgres:16.10
    command: [postgres, -c, max_connections=200]
    environment:
      POSTGRES_USER: rollout
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    ports: [127.0.0.1:5432:5432]
    volumes: [postgres:/var/lib/postgresql/data]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rollout]
      interval: 3s
      retries: 40

  temporal-schema:
    image: temporalio/admin-tools:1.31.0
    depends_on: {postgres: {condition: service_healthy}}
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD:?}
    entrypoint: [/bin/sh, -euc]
    command:
      - |
        for pair in temporal:temporal temporal_visibility:visibility; do
          tool="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u rollout --db $${pair%:*}"
          $$tool create
          $$tool setup-schema -v 0.0
          $$tool update-schema -d "/etc/temporal/schema/postgresql/v12/$${pair#*:}/versioned"
        done

  temporal:
    image: temporalio/server:1.31.0
    depends_on: {temporal-schema: {condition: service_completed_successfully}}
    environment:
      BIND_ON_IP: 0.0.0.0
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: rollout
      POSTGRES_PWD: ${POSTGRES_PASSWORD:?}
      # Each of Temporal's four services has both of these pools, which makes 48 connections.
      # The API and each rollout worker open up to 20.
      SQL_MAX_CONNS: "10"
      SQL_MAX_IDLE_CONNS: "10"
      SQL_VIS_MAX_CONNS: "2"
      SQL_VIS_MAX_IDLE_CONNS: "2"
      DYNAMIC_CONFIG_FILE_PATH: config/dynamicconfig/rollout.yaml
    configs: [{source: temporal, target: /etc/temporal/config/dynamicconfig/rollout.yaml}]
    ports: [127.0.0.1:7233:7233]
    restart: unless-stopped
    healthcheck:
      test: [CMD, nc, -z, localhost, "7233"]
      interval: 3s
      retries: 60

  temporal-namespace:
    image: temporalio/admin-tools:1.31.0
    depends_on: {temporal: {condition: service_healthy}}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    entrypoint: [/bin/sh, -euc]
    command:
      - |
        until temporal operator namespace describe -n default; do
          temporal operator namespace create -n default --retention 720h || sleep 2
        done

  temporal-ui:
    image: temporalio/ui:2.49.1
    depends_on: {temporal: {condition: service_healthy}}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports: [127.0.0.1:8233:8080]
    restart: unless-stopped

  migrations:
    <<: *rollout
    depends_on: {postgres: {condition: service_healthy}}
    command: [db, upgrade]

  worker:
    <<: *rollout
    depends_on:
      migrations: {condition: service_completed_successfully}
      temporal-namespace: {condition: service_completed_successfully}
    command: [worker, --metrics=0.0.0.0:9464]
    ports: [127.0.0.1:9464:9464, 127.0.0.1:8480:8480]  # the second is the API's
    restart: unless-stopped
    stop_grace_period: 6m
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9464/metrics')"]
      interval: 15s

  api:
    <<: *rollout
    depends_on: {worker: {condition: service_healthy}}
    network_mode: service:worker  # so that it reaches whatever the worker does, such as the emulator
    # Its port is published on loopback alone. A proxy on this machine provides TLS for the rest.
    command: [api, --host=0.0.0.0, --port=8480, --behind-proxy]
    restart: unless-stopped
    stop_grace_period: 2m
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8480/healthz')"]
      interval: 15s

  emulator:
    <<: *rollout
    profiles: [emulator]
    depends_on: {worker: {condition: service_healthy}}
    network_mode: service:worker  # it listens on loopback alone
    command: [emulate, --pods=4, --platform=hgx-h100, --speed=600, --no-random-faults, --port=8400]

configs:
  temporal:
    content: |
      system.forceSearchAttributesCacheRefreshOnRead: [{value: true}]
      matching.longPollExpirationInterval: [{value: 7s}]

volumes:
  home:
  postgres:
