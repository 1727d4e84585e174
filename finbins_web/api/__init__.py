"""The HTTP API under /api/v1, its tokens, /healthz and /metrics.

An endpoint is a function in `routers`, with an explicit `operation_id`; each of its schemas has an
explicit `title`. It needs the scope `read` unless it names others, as in `auth=Bearer("write")`.
It may raise `FinBinsError` (422) or `problems.ApiError`. One that starts a job returns
`routers.jobs.create_job_response(request, job)`.
"""
