from textwrap import fill

from django.core.management.base import BaseCommand


class Narrator:
    """Prints the tour, and remembers the claims that did not hold."""

    def __init__(self, command: BaseCommand) -> None:
        self.stdout = command.stdout
        self.style = command.style
        self.chapters = 0
        self.broken: list[str] = []

    def chapter(self, title: str, story: str) -> None:
        self.chapters += 1
        self.say(self.style.MIGRATE_HEADING(f"\n{self.chapters}. {title}"))
        self.say(fill(story, 80, initial_indent="   ", subsequent_indent="   "))

    def figure(self, label: str, value: object) -> None:
        self.say(f"     {label:<34}{value}")

    def claim(self, text: str, holds: bool) -> None:
        if not holds:
            self.broken.append(text)
        verdict = self.style.SUCCESS("ok") if holds else self.style.ERROR("FAILED")
        self.say(f"   {verdict}  {text}")

    def say(self, line: str) -> None:
        self.stdout.write(line)
        self.stdout.flush()
