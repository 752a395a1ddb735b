"""`lightning merge`: from several checkpoints to one."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.config import Request, names, resolve
from benchmarks.layers import built_in, merged, validated
from datamodules.errors import UserError
from datamodules.files.cache import atomic, write_json
from datamodules.settings import Section
from lit_modules.adapters.card import FILE, Card, read_card, weights_hash
from lit_modules.adapters.factors import Factors, write_factors
from lit_modules.adapters.merge import merge_layers, read_layers, reduced, stacked, weights_for
from lit_modules.settings import MergeSettings, Seed, check_merge_method

USED_SETTINGS = {"ties": {"density"}, "dare": {"density"}, "tuned": {"examples", "epochs", "learning_rate"}}
LOADING_KEYS = ("load_in_8bit", "max_length")


class _Seeded(Section):
    seed: Seed


def _joint_card(folders: Sequence[Path]) -> Card:
    """What the adapters have in common, which must be their base and each task's prompt."""
    cards = [read_card(folder) for folder in folders]
    joint = Card(base=max((card.base for card in cards), key=lambda base: bool(base.revision)))
    for folder, card in zip(folders, cards, strict=True):
        same = card.base.revision == joint.base.revision if card.base.revision else _same_name(card, joint)
        if not same:
            raise UserError(
                f"{folder} was trained on {card.base.model} (revision {card.base.revision}), and another adapter on "
                f"{joint.base.model} (revision {joint.base.revision}). Merge adapters of one base."
            )
        for task, prompt in card.prompts.items():
            if joint.prompts.setdefault(task, prompt)["prompt"] != prompt["prompt"]:
                raise UserError(
                    f"{folder} and another adapter learnt {task} from different prompts. Train them on one."
                )
        joint.examples = card.examples | joint.examples
        joint.training = {key: card.training[key] for key in LOADING_KEYS if key in card.training} | joint.training
        joint.parents.append(weights_hash(folder))
        joint.fit_seconds += card.fit_seconds
        joint.peak_memory_mb = max(joint.peak_memory_mb, card.peak_memory_mb)
    return joint


def _same_name(card: Card, joint: Card) -> bool:
    """A plain PEFT folder records only its base's name or path."""
    from lit_modules.pretrained import locate

    if card.base.model == joint.base.model:
        return True
    return Path(card.base.model).is_dir() and locate(card.base.model).revision == (
        joint.base.revision or (Path(joint.base.model).is_dir() and locate(joint.base.model).revision)
    )


def merge_adapters(adapters: Sequence[str | Path], method: str, out: str | Path | None, request: Request) -> Path:
    check_merge_method(method)
    folders = [Path(adapter) for adapter in adapters]
    if len(folders) < 2 and method != "svd":
        raise UserError("A merge needs at least two adapters.")
    card = _joint_card(folders)
    profile = request.declared("profiles").get(request.chosen("profile") or built_in()["defaults"]["profile"], {})
    settings = validated(MergeSettings, merged(profile, *request.layers).get("merging", {}), "merging.")
    weights_for(len(folders), settings)
    seed = validated(_Seeded, {"seed": request.chosen("seed") or 0}).seed
    card.merge = {"method": method, "seed": seed} | settings.model_dump(
        include={"weights", "rank", *USED_SETTINGS.get(method, ())}
    )
    config, layers = read_layers(folders)
    tuning = _Tuning(card, request, settings, config, layers) if method == "tuned" else None

    folder = Path(out).resolve() if out else card.folder()
    if (folder / FILE).exists() and read_card(folder).folder() == card.folder():
        return folder
    if folder.is_file() or any(folder.glob("*")):
        raise UserError(f"{folder} already holds something else. Pass another folder to --out, or delete this one.")
    start = time.perf_counter()
    with atomic(folder) as draft:
        if tuning:
            factors = tuning.fit(draft)
        else:
            factors = merge_layers(layers, method, settings, seed)
            card.merge_seconds = time.perf_counter() - start
        write_factors(draft, factors, config)
        card.fit_seconds += card.merge_seconds
        card.write(draft)
    return folder


class _Tuning:
    def __init__(
        self,
        card: Card,
        request: Request,
        merging: MergeSettings,
        config: Any,
        layers: dict[str, list[Factors]],
    ) -> None:
        from benchmarks.runs.run import base_of, load_data
        from lit_modules.adapters.tuned import TunedMerge

        tasks = names(request.chosen("task")) or list(card.prompts)
        if not any(layer.get("data") for top in request.layers for layer in (top, *top.get("tasks", {}).values())):
            raise UserError("`tuned` fits on validation examples. Say whose with --data: a path, `official` or `demo`.")
        cell = {"task": tasks, "method": "lora"}
        with TemporaryDirectory() as folder:  # The joint card brings base and prompts, as any adapter's does.
            card.write(Path(folder))
            settings = resolve(replace(request, cell=merged(request.cell, cell, {"adapter": folder})))
            self.base = base_of(settings)
        sized = {
            name: task.model_copy(update={"train_size": merging.examples, "limit": 1})
            for name, task in settings.tasks.items()
        }
        training = {
            "epochs": merging.epochs,
            "learning_rate": merging.learning_rate,
            "optimizer": "adamw",
            "weight_decay": 0.0,
        }
        settings = settings.model_copy(update={**training, "schedule": "linear", "adapter": None, "tasks": sized})
        self.data = load_data(settings, learn_from="validation")
        self.card, self.system = card, TunedMerge(settings, self.data.tasks, config, layers)
        assert card.merge
        card.merge["validation"] = {name: task.train.fingerprint() for name, task in self.data.tasks.items()}
        card.merge["training"] = settings.model_dump(include={"batch_size", "dtype", "warmup", "max_grad_norm"})

    def fit(self, folder: Path) -> dict[str, Factors]:
        from benchmarks.runs.fit import fit

        state = self.card.folder().with_name(f"{self.card.folder().name}.resume")
        self.system.prepare(self.base)
        cost = fit(self.system, self.data, state)
        state.unlink(missing_ok=True)
        self.card.merge_seconds, self.card.history = cost["fit_seconds"], cost["history"]
        self.card.peak_memory_mb = max(self.card.peak_memory_mb, cost["peak_memory_mb"])
        weights, rank = self.system.fitted(), self.system.settings.merging.rank
        write_json(folder / "mixing.json", weights)
        factors = {layer: stacked(parts, weights[layer]) for layer, parts in self.system.layers.items()}
        return {layer: reduced(whole, rank) for layer, whole in factors.items()} if rank else factors
