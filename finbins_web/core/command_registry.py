"""The registry of FinBins's commands. It imports nothing, so that `finbins --help` is instant.

To add a command, subclass `FinBinsCommand` in an app's `management/commands/NAME.py` and list it
here. The order is that of `finbins --help`, which shows each description's first sentence.
"""

COMMAND_DESCRIPTIONS = {
    "up": "Run FinBins: database, broker, pages, API, workers and beat. Ctrl-C stops it all.",
    "run": "Code and check a file of firms, from file to file, keeping nothing.",
    "import": "Import a file, and score the firms that it changes.",
    "train": "Train a model on the codes that people and sources gave, and score with it.",
    "score": "Score the firms whose data, code or model has changed.",
    "export": "Write every firm's code, status and suggestions to a file.",
    "search": "Find the few figures and ratios that best tell the codes apart.",
    "cluster": (
        "Group banks by business model. Given a file, it works on that alone and keeps nothing."
    ),
    "models": "List model versions; promote, roll back or withdraw one; stop automatic coding.",
    "recode": "Move the register to another scheme, keeping its codes in the old one.",
    "statistics": (
        "Write firms and a figure's total by code or sub-sector, or the flows between them."
    ),
    "user": "Add a person and print their first password, or change their groups.",
    "token": "Print a new API token for a client, or revoke the client's tokens.",
    "backup": "Write the whole installation, models included, to one file.",
    "restore": "Load a backup into this installation.",
    "web": "Run the pages and the API alone, as one service of several.",
    "worker": "Run workers alone, on this host or another.",
    "beat": "Run the schedule alone: nightly jobs, and requeueing of unfinished jobs.",
}
