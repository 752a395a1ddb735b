"""Items' photos and sounds: finding them, fetching them once, and opening them safely."""

import base64
import io
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image, ImageOps

from datamodules.errors import UserError
from datamodules.files.cache import atomic, cache_folder
from datamodules.hashing import digest, digest_file

MAX_BYTES = 50 * 2**20
MAX_PIXELS = 100_000_000
LONGEST_SIDE = 1024
CONNECTIONS = 16
SECONDS = 30
PHOTO_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def open_photo(path: str | Path, side: int = LONGEST_SIDE) -> Image.Image | None:
    """Upright, in RGB on white, and no larger than `side`. None if the file is no usable photo."""
    try:
        with Image.open(path, formats=PHOTO_FORMATS) as file:
            file.draft("RGB", (side, side))
            if file.width * file.height > MAX_PIXELS:
                return None
            photo = ImageOps.exif_transpose(file)
            if photo.mode.startswith("I;16"):  # Pillow would clip 16 bits to white.
                photo = photo.point(lambda level: level / 257)
            photo = photo.convert("RGBA")
        photo.thumbnail((side, side))
        return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")
    except Exception:  # Each decoder has its own errors.
        return None


def data_url(photo: Image.Image) -> str:
    """As a JPEG without the file's metadata."""
    photo.save(content := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _is_url(place: str) -> bool:
    return place.lower().startswith(("http://", "https://"))


class MediaFiles:
    def __init__(self, ids: Sequence[str], places: Sequence[str | None], home: Path, folder: str | None = None) -> None:
        """`places` are URLs, or paths below `home`. With `folder`, files are looked for there and nowhere else."""
        if folder and not Path(folder).is_dir():
            raise UserError(f"There is no folder {folder}. Give --photos the folder that holds the photos.")
        self.ids = ids
        self.places = places
        self.home = home
        self.folder = folder

    @cached_property
    def _by_name(self) -> dict[str, Path]:
        files = [path for path in sorted(Path(self.folder or "").rglob("*")) if path.is_file()]
        names = {path.stem: path for path in files} | {path.name: path for path in files}
        return names | {path.relative_to(self.folder or "").as_posix(): path for path in files}

    @cached_property
    def _cache(self) -> Path:
        return cache_folder("media")

    def path(self, item: int) -> Path | None:
        """Where the item's file is, or would be once fetched."""
        place = (self.places[item] or "").replace("\\", "/")
        if self.folder:
            name = place.split("?")[0].rsplit("/", 1)[-1]
            return next(filter(None, map(self._by_name.get, (place, name, unquote(name), self.ids[item]))), None)
        if _is_url(place):
            return self._cache / digest(place)
        # A data file may not point at the user's other files, which could then be sent to a server.
        path = Path(os.path.normpath(self.home / place))
        return path if place and path.is_relative_to(self.home) else None

    def __bool__(self) -> bool:
        return bool(self.folder) or any(self.places)

    def sizes(self) -> list[Any]:
        """Cheap to take, and changes when a local file is added, removed or replaced by one of another size."""

        def size(item: int) -> Any:
            if not self.folder and _is_url(self.places[item] or ""):
                return self.places[item]
            return path.stat().st_size if (path := self.path(item)) and os.path.isfile(path) else None  # noqa: PTH113

        return [size(item) for item in range(len(self.ids))] if self else []

    def contents(self, items: Iterable[int]) -> str:
        """Gives a hash of the items' local files. A URL stands for its file, so that none is fetched for this."""
        local = [item for item in items if self.folder or not _is_url(self.places[item] or "")]
        return digest([(item, digest_file(path)) for item, path in self.present(local).items()])

    def present(self, items: Iterable[int]) -> dict[int, Path]:
        paths = {item: self.path(item) for item in items}
        return {item: path for item, path in paths.items() if path and os.path.isfile(path) and path.stat().st_size}  # noqa: PTH113

    def gather(self, items: Iterable[int]) -> dict[int, Path]:
        """Those of the items' files that exist, after fetching any that have not been asked for."""
        items = list(items)
        remote = {} if self.folder else {self.places[item] or "": self.path(item) for item in items}
        if missing := {url: path for url, path in remote.items() if _is_url(url) and path and not path.exists()}:
            from requests import Session
            from requests.adapters import HTTPAdapter, Retry

            retries = Retry(
                2,
                connect=1,
                backoff_factor=0.2,
                status_forcelist=(429, 500, 502, 503, 504),
                respect_retry_after_header=False,
            )
            with Session() as http, ThreadPoolExecutor(CONNECTIONS) as pool:
                for scheme in ("http://", "https://"):
                    http.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS, max_retries=retries))
                list(pool.map(partial(_download, http), missing, missing.values()))
        return self.present(items)


def _download(http: Any, url: str, path: Any) -> None:
    """A dead link or an endless file leaves an empty file, so it is not asked for again. A passing fault does not."""
    from urllib3.exceptions import HTTPError

    content = b""
    deadline = time.monotonic() + 4 * SECONDS
    try:
        with http.get(url, stream=True, timeout=(5, SECONDS)) as response:
            if response.status_code not in (200, 404, 410):
                return
            while (
                response.status_code == 200
                and len(content) <= MAX_BYTES
                and (block := response.raw.read1(2**20, decode_content=True))
            ):
                content += block
                if time.monotonic() > deadline:
                    return
    except (HTTPError, OSError, ValueError):
        return
    with atomic(path) as draft:
        draft.write_bytes(content if len(content) <= MAX_BYTES else b"")
