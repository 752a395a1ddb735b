"""Free text."""

from datamodules.examples import Fields
from datamodules.formats.base import Format, Parsed


class Text(Format):
    constrains = False

    def render(self, fields: Fields, target: str) -> str:
        return target

    def parse(self, fields: Fields, output: str) -> Parsed:
        answer = output.strip()
        return Parsed(answer, bool(answer))
