"""A small invented shop, written in the publishers' layouts so that the real readers read it."""

from pathlib import Path

from datamodules.files.cache import built_once, cache_folder
from datamodules.hashing import digest_files


def demo_shop() -> Path:
    from datamodules.demo.layouts import write_shop

    version = digest_files(Path(__file__).parent.glob("*.py"))
    return built_once(cache_folder("demo") / version, write_shop)
