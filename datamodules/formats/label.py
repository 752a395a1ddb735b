"""One label from a fixed list."""

from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed


class Label(Format):
    def render(self, fields: Fields, target: str) -> str:
        return target

    def parse(self, fields: Fields, output: str) -> Parsed:
        answer = output.strip()
        return Parsed(answer, True) if answer in self.labels else Parsed(None, False)

    def options(self, fields: Fields) -> tuple[str, ...]:
        return self.labels
