"""Us alone, on inputs of every size."""

from .report import print_table
from .workers import OURS, Servers, workers

TABLES = {
    "inputs.reads": ["Read", "Local hit", "async", "Redis hit", "async", "Miss"],
    "inputs.writes": ["Call", "Sync", "Async"],
    "inputs.scale": ["Work", "Time"],
    "inputs.memory": ["Work", "Result"],
    "anatomy.steps": ["Step", "Time so far"],
}


def run(servers: Servers, only: str) -> None:
    for name, header in TABLES.items():
        if only in name:
            with workers(servers, [OURS]) as [worker]:
                print_table(name.partition(".")[2].capitalize(), header, worker.call(name))
