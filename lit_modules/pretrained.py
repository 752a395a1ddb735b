"""Finding a pretrained model, naming its exact version, and loading it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.errors import UserError, first_line
from datamodules.hashing import digest_files
from lit_modules.remote_code import DEQUANTISED, quantisation_of, without_hub_kernels

RANDOM = "random:"
MODEL_FILES = {".json", ".safetensors", ".bin", ".model", ".txt", ".jinja"}


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str
    """A hub commit, or a hash of a folder's files."""
    folder: Path | None

    def load(self, auto_class: Any, **options: Any) -> Any:
        from transformers import PreTrainedConfig, PreTrainedModel

        source = self.folder or self.name
        where = {} if self.folder else {"revision": self.revision}
        try:
            if hasattr(auto_class, "_model_mapping") or issubclass(auto_class, PreTrainedModel):
                config, _ = PreTrainedConfig.get_config_dict(source, **where)
                if "quantization_config" in options and quantisation_of(config) in DEQUANTISED:
                    raise UserError(f"'{self.name}' is already quantised. Use --set load_in_8bit=false.")
                options |= without_hub_kernels(self.name, config)
            return auto_class.from_pretrained(source, trust_remote_code=False, **where, **options)
        except UserError:
            raise
        except Exception as error:  # Each file format and hub failure has its own class.
            raise UserError(
                f"Cannot load '{self.name}' with {auto_class.__name__}: {first_line(error)}\n"
                "Check that the model suits this method and that its files are whole, or pass another --model."
            ) from error

    def download(self) -> None:
        """Fetches what `load` will need. A failure is left for `load`, which explains it."""
        from huggingface_hub import hf_hub_download, list_repo_files

        with suppress(Exception):
            names = [] if self.folder else list_repo_files(self.name, revision=self.revision)
            suffixes = MODEL_FILES - {".bin"} if any(name.endswith(".safetensors") for name in names) else MODEL_FILES
            for name in (name for name in names if "/" not in name and Path(name).suffix in suffixes):
                hf_hub_download(self.name, name, revision=self.revision)

    def tokenizer(self, **options: Any) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self.load(AutoTokenizer, **options)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"'{self.name}' has no tokenizer.json. Save its tokenizer beside the model.")
        return tokenizer


def locate(name: str | None, revision: str | None = None) -> Pretrained:
    if not name:
        raise UserError("This method needs a model. Pass --model with a hub name or a folder.")
    if name.startswith(RANDOM):
        from lit_modules.tiny import tiny_model

        folder = tiny_model(name.removeprefix(RANDOM))
    elif not (folder := Path(name)).is_dir():
        return Pretrained(name, _hub_commit(name, revision), None)
    if not (folder / "config.json").exists():
        cure = "--adapter" if (folder / "adapter_config.json").exists() else "the folder that save_pretrained wrote"
        raise UserError(f"{folder} has no config.json, so it is not a model. Use {cure}.")
    return Pretrained(name, digest_files(path for path in folder.iterdir() if path.suffix in MODEL_FILES), folder)


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"There is no model folder {name}. Pass --model with a hub name or a folder.")
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except (OSError, ValueError) as error:
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError) or status == 403:
            cause = f"is gated, or access is refused. Accept its licence at https://huggingface.co/{name}"
            cure = "and run `hf auth login`"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            cause = "is not cached and the hub is unreachable. Check the network"
            cure = "and HF_HUB_OFFLINE"
        else:
            cause = "is neither a folder nor a hub model that you can see. Check its name"
            cure = "and revision"
        raise UserError(f"The model '{name}' {cause} {cure}, or pass another --model.") from error
