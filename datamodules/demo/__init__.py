"""A small invented shop, written in the publishers' layouts so that the real readers read it."""

from pathlib import Path
from pkgutil import resolve_name

from datamodules.files.cache import built_once, cache_folder
from datamodules.hashing import digest_files

WRITERS = {
    "text": "layouts:write_shop",
    "bundles": "baskets:write_bundles",
    "histories": "baskets:write_histories",
    "control-bundles": "controls:write_bundles",
    "control-histories": "controls:write_histories",
    "tables": "tables:write_tables",
}


def demo_shop(part: str = "text") -> Path:
    version = digest_files(Path(__file__).parent.glob("*.py"))
    return built_once(cache_folder("demo") / f"{part}-{version}", resolve_name(f"{__name__}.{WRITERS[part]}"))
