#!/usr/bin/env python
"""The `finbins` command, from a checkout."""

from finbins_web.local.cli import main

if __name__ == "__main__":
    main()
