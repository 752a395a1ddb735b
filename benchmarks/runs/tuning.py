"""Fitting the `tuned` merge."""

from dataclasses import replace
from typing import Any

from benchmarks.config import Request, resolve
from benchmarks.runs.assembly import base_of, load_data
from benchmarks.runs.checkpoints import resume_file
from benchmarks.runs.fit import fit
from benchmarks.runs.watchers import Watchers
from datamodules.errors import UserError
from lit_modules.adapters.card import Card, read_card
from lit_modules.adapters.factors import Factors, Parents
from lit_modules.adapters.merge import reduced, stacked
from lit_modules.adapters.tuned import TunedMerge
from lit_modules.hardware import dtype_of
from lit_modules.settings import LanguageModelSettings


class Tuning:
    def __init__(self, card: Card, request: Request, parents: Parents, layers: dict[str, list[Factors]]) -> None:
        """`card` is the adapters' joint card. It brings the base and the prompts, and `fit` fills in its cost."""
        if not any("data" in scope for layer in request.layers for scope in (layer, *layer.get("tasks", {}).values())):
            raise UserError("`tuned` fits on validation examples. Say whose with --data: a path, `official` or `demo`.")
        settings = resolve(replace(request, flags=request.flags | {"method": "lora"}), card)
        merging = settings.merging
        sizes = {"train_size": settings.merging.examples, "limit": 1}
        self.settings = settings.model_copy(
            update={
                "tasks": {name: task.model_copy(update=sizes) for name, task in settings.tasks.items()},
                "epochs": merging.epochs,
                "learning_rate": merging.learning_rate,
                "schedule": "linear",
                "optimizer": "adamw",
                "weight_decay": 0.0,
                "keep_epoch": "last",
                "patience": None,
                "dtype": dtype_of(settings),
            }
        )
        self.card = card
        self.data = load_data(self.settings, learn_from="validation")
        assert isinstance(self.settings, LanguageModelSettings)
        trained_on = [read_card(folder).prompts for folder in parents.folders]
        owners = {name: [n for n, tasks in enumerate(trained_on) if name in tasks] for name in self.data.tasks}
        self.system = TunedMerge(self.settings, self.data.tasks, parents, layers, merging, owners)

    def identity(self) -> dict[str, Any]:
        """What else determines the fitted weights."""
        return {
            "validation": {name: task.train.fingerprint() for name, task in self.data.tasks.items()},
            **self.settings.model_dump(include={"batch_size", "dtype", "warmup", "max_grad_norm"}),
        }

    def fit(self) -> dict[str, Factors]:
        card = self.card
        state = resume_file(self.card)
        rank = self.settings.merging.rank
        self.system.load(base_of(self.settings, card.base))
        cost = fit(self.system, self.data, state, Watchers())
        state.unlink(missing_ok=True)
        card.merge_seconds = cost["fit_seconds"]
        card.history = cost["history"]
        card.mixing = self.system.fitted()
        card.peak_memory_mb = max(card.peak_memory_mb, cost["peak_memory_mb"])
        factors = {layer: stacked(parts, card.mixing[layer]) for layer, parts in self.system.layers.items()}
        return {layer: reduced(whole, rank) for layer, whole in factors.items()} if rank else factors
