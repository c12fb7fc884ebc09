# Prefect on PostgreSQL, corpusmill's deployment, and a Dask cluster. See docs/docker.md.
name: corpusmill

x-corpusmill: &corpusmill
  build: .
  image: corpusmill:local
  pull_policy: build
  init: true
  restart: unless-stopped

x-with-files: &with-files
  <<: *corpusmill
  # The flow and the workers must see the same files under the same paths.
  volumes:
    - ${CORPUS_DIR:-./examples}:/data/in:ro
    - ${OUT_DIR:-out}:/data/out

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, in letters and digits}
    volumes:
      - postgres:/var/lib/postgresql/data
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prefect]
      interval: 5s
      retries: 20

  prefect:
    <<: *corpusmill
    entrypoint: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      DO_NOT_TRACK: "1"
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set it in .env, as user:password}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/corpusmill/ui
    ports:
      - 127.0.0.1:4200:4200
    networks: [default, database]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 30

  corpusmill:
    <<: *with-files
    command:
      - serve
      - --config=/data/in/${CONFIG:-nightly.toml}
      - --output=/data/out/{date}
      - --cache-dir=/data/out/cache
      - --dask=tcp://scheduler:8786
      - --cron=${CRON:-0 3 * * *}
    environment:
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_AUTH}
      PREFECT_UI_URL: http://127.0.0.1:4200
      CORPUSMILL_NOTIFY_URL: ${NOTIFY_URL:-}
      TZ: ${TZ:-UTC}
    stop_grace_period: 30s
    depends_on:
      prefect: { condition: service_healthy }
      worker: { condition: service_started }

  scheduler:
    <<: *corpusmill
    entrypoint: [dask, scheduler, --host, scheduler, --port, "8786", --no-dashboard]

  worker:
    <<: *with-files
    entrypoint: [dask, worker, "tcp://scheduler:8786", --no-dashboard]
    deploy:
      replicas: 2
    depends_on: [scheduler]

networks:
  database:
    internal: true

volumes:
  postgres:
  out:
