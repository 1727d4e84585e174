"""The `finbins` command, the embedded PostgreSQL and Redis, the supervisor and backups."""
