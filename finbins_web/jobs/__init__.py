"""The job queue: jobs are rows in PostgreSQL, and each chunk of a job is one transaction."""
