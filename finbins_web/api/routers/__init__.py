"""The endpoints under /api/v1. Each module has a router, which `urls` mounts."""
