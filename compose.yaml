# Prefect on PostgreSQL, corpusmill's deployment, and a Dask cluster. See docs/guides/docker.md.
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
    - dask:/data/dask:ro

# Dask runs any code that it is sent, and every user of a Linux host can reach a container's ports.
x-dask-tls: &dask-tls
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /data/dask/dask.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /data/dask/dask.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /data/dask/dask.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /data/dask/dask.pem
  DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES: "[]"
  DASK_DISTRIBUTED__WORKER__HTTP__ROUTES: "[]"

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
    entrypoint: [uvicorn, --factory, "corpusmill.flows.server_process:guarded_app"]
    command: [--host=0.0.0.0, --port=4200, --no-access-log]
    environment:
      DO_NOT_TRACK: "1"
      PREFECT_API_URL: http://prefect:4200/api # Admits this name as a Host.
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_API_AUTH_STRING: ${PREFECT_AUTH:?set it in .env, as user:password}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect:${POSTGRES_PASSWORD}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: /api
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
      - --dask=tls://scheduler:8786
      - --cron=${CRON:-0 3 * * *}
    environment:
      <<: *dask-tls
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: ${PREFECT_AUTH}
      PREFECT_UI_URL: http://127.0.0.1:4200
      CORPUSMILL_NOTIFY_URL: ${NOTIFY_URL:-}
      TZ: ${TZ:-UTC}
    stop_grace_period: 30s
    depends_on:
      prefect: { condition: service_healthy }
      worker: { condition: service_started }

  dask-key:
    <<: *corpusmill
    restart: "no"
    entrypoint: [sh, -c]
    command:
      - >-
        umask 077; test -s /data/dask/dask.pem || openssl req -x509 -newkey rsa:2048 -nodes -days 3650
        -subj /CN=dask -keyout /data/dask/dask.pem -out /data/dask/dask.pem
    volumes:
      - dask:/data/dask

  scheduler:
    <<: *corpusmill
    entrypoint: [dask, scheduler, --host, scheduler, --port, "8786", --no-dashboard]
    environment: *dask-tls
    volumes:
      - dask:/data/dask:ro
    depends_on:
      dask-key: { condition: service_completed_successfully }

  worker:
    <<: *with-files
    entrypoint: [dask, worker, "tls://scheduler:8786", --no-dashboard]
    environment: *dask-tls
    deploy:
      replicas: 2
    depends_on: [scheduler]

networks:
  database:
    internal: true

volumes:
  postgres:
  out:
  dask:
