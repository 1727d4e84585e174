# FinBins as separate services, behind an HTTPS proxy of yours. Its three variables have no
# defaults: docs/operations.md shows how to write the .env file.
name: finbins

x-finbins: &finbins
  build: .
  init: true
  restart: unless-stopped
  environment:
    FINBINS_URL: ${FINBINS_URL:?Set it to the https address that people will use}
    FINBINS_SECRET_KEY: ${FINBINS_SECRET_KEY:?Set it to 64 random hexadecimal digits}
    FINBINS_DATABASE_URL: postgresql://finbins:${FINBINS_SERVER_PASSWORD:-}@db/finbins
    FINBINS_BROKER_URL: redis://:${FINBINS_SERVER_PASSWORD:-}@redis
    # Passed on if they are set.
    FINBINS_ALLOWED_HOSTS:
    FINBINS_DEBUG:
    FINBINS_PRETRAINED:
    FINBINS_RETRAIN_AFTER:
    FINBINS_WORKERS:
    FINBINS_WEB_WORKERS:
    FINBINS_EMAIL_HOST:
    FINBINS_EMAIL_PORT:
    FINBINS_EMAIL_USER:
    FINBINS_EMAIL_PASSWORD:
    FINBINS_EMAIL_FROM:
    FINBINS_EMAIL_TLS:
    FINBINS_SCHEDULE_SCORE:
  # Every other variable in .env, such as the remaining schedules or a proxy.
  env_file:
    - path: .env
      required: false
  volumes:
    # The pretrained model and compiled kernels.
    - cache:/home/finbins/.cache
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy

services:
  db:
    image: postgres:18
    restart: unless-stopped
    shm_size: 1gb
    command:
      - postgres
      - --max_connections=300
      - --shared_buffers=512MB
      - --work_mem=64MB
      - --max_wal_size=4GB
      - --jit=off
      # Statements and the details of errors quote firms' data.
      - --log_min_messages=fatal
      - --log_min_error_statement=panic
    environment:
      POSTGRES_USER: finbins
      POSTGRES_PASSWORD: ${FINBINS_SERVER_PASSWORD:?Set it to 64 random hexadecimal digits}
      POSTGRES_INITDB_ARGS: --locale=C --encoding=UTF8 --locale-provider=builtin --builtin-locale=C.UTF-8
    volumes:
      - database:/var/lib/postgresql
    healthcheck:
      # Over TCP, which the server that only creates the database does not listen on.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=finbins]
      interval: 3s
      retries: 40

  redis:
    image: redis:8
    restart: unless-stopped
    user: redis
    # The password goes in on standard input, so that no process list shows it.
    command: [sh, -c, 'echo "requirepass $$REDISCLI_AUTH" | redis-server - --save ""']
    init: true
    environment:
      REDISCLI_AUTH: ${FINBINS_SERVER_PASSWORD:-}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep PONG]
      interval: 3s
      retries: 20

  migrate:
    <<: *finbins
    command: [migrate]
    restart: "no"
    depends_on:
      db:
        condition: service_healthy

  web:
    <<: *finbins
    command: [web, --host=0.0.0.0, --port=8000]
    ports:
      - 127.0.0.1:8000:8000

  worker:
    <<: *finbins
    command: [worker]

  beat:
    <<: *finbins
    command: [beat]

volumes:
  cache:
  database:
