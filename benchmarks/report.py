from collections.abc import Sequence


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1 or unit == "µs":
            break
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """As reStructuredText, which is how the manual holds it."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["=" * width for width in widths]
    print(f"\n{title}\n")
    for row in (rule, header, rule, *rows, rule):
        print("  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)
