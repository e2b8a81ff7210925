"""Us alone, on inputs of every size."""

from .report import print_table
from .workers import OURS, Servers, workers

TABLES = {
    "reads": ["Read", "Local hit", "async", "Redis hit", "async", "Miss"],
    "writes": ["Call", "Sync", "Async"],
    "scale": ["Work", "Time"],
    "memory": ["Work", "Result"],
}


def run(servers: Servers, only: str) -> None:
    for name, header in TABLES.items():
        if only in name:
            with workers(servers, [OURS]) as [worker]:
                print_table(name.capitalize(), header, worker.call(f"inputs.{name}"))
