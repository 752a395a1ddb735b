"""`bundle-llm`: a language model whose items are a title and a feature token, trained in stages."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.task import Task
from lit_modules.adapters.card import read_card
from lit_modules.engine.tree import Tokens
from lit_modules.features.vectors import ItemVectors, available, check_files, load_weights, vector_inputs
from lit_modules.hardware import device_of
from lit_modules.llm.candidates import eased
from lit_modules.llm.fusion import Fusion
from lit_modules.llm.module import LanguageModel
from lit_modules.settings import HybridSettings, LanguageModelSettings, Stage

FILE = "fusion.safetensors"


class HybridModel(LanguageModel):
    Settings = HybridSettings
    settings: HybridSettings
    formats = ("choice", "ranking")

    def __init__(self, name: str, settings: HybridSettings, tasks: dict[str, Task]) -> None:
        super().__init__(name, settings, tasks)
        self.task = self.only_task()
        self.asked = settings
        self.fusion: Fusion | None = None
        self.stage: Stage | None = None
        self.stages: Sequence[Stage] = settings.stages
        if not available(self.task, settings, settings.fusion.modalities):
            if "text" not in settings.fusion.modalities or settings.stages == ["fusion"]:
                raise self._nothing_to_fuse()
            self.stages = ["text"]
            ItemVectors.report(self.task, settings.fusion.modalities, {})

    def _nothing_to_fuse(self) -> UserError:
        return UserError(
            f"{self.task.source.path} gives no vector of the kinds {', '.join(self.asked.fusion.modalities)}. "
            "Change fusion.modalities, or use --set 'stages=[text]'."
        )

    @cached_property
    def _vector_inputs(self) -> dict[str, str]:
        return vector_inputs(self.task, self.asked, self.asked.fusion.modalities if self.stages != ["text"] else ())

    def inputs(self) -> dict[str, Any]:
        return super().inputs() | {"vector_inputs": self._vector_inputs}

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        """The text stage knows nothing of features, so all variants of fusion share its checkpoint."""
        (text,) = super().stage_hyperparameters()
        of_features = HybridSettings.model_fields.keys() - {*LanguageModelSettings.model_fields, "curriculum"}
        fused = {key: text.pop(key) for key in of_features}
        fused |= {"catalogue": self.task.catalogue.fingerprint, "vector_inputs": self._vector_inputs}
        return [
            text | (fused if stage != "text" else {}) | {"stages": list(self.stages[:count])}
            for count, stage in enumerate(self.stages, start=1)
        ]

    def create_weights(self) -> None:
        if self.stage is None and self.settings.trains and not self.has_weights:
            self.set_stage(0)
        super().create_weights()

    def set_stage(self, number: int) -> None:
        super().set_stage(number)
        self.stage = self.stages[number]
        fusion = self.asked.fusion
        changes = (
            fusion.model_dump(include={"epochs", "learning_rate"}, exclude_none=True) if self.stage == "fusion" else {}
        )
        self.settings = self.asked.model_copy(update=changes)
        groups = self.task.train.column("group")[: fusion.examples if self.stage == "fusion" else None]
        self.train_rows = len(groups)
        if self.stage != "text" and "bi" in available(self.task, self.asked, fusion.modalities):
            # The graph must do without these questions' bundles, so they may take only half of all.
            taken = list(dict.fromkeys(groups))[max(1, len(self.task.catalogue.basket_names) // 2) :]
            self.train_rows = groups.index(taken[0]) if taken else len(groups)

    def check(self) -> None:
        super().check()
        check_files(self.task, self.settings, self.settings.fusion.modalities if self.stages != ["text"] else ())

    def start_learning(self) -> None:
        if self.stage == "fusion":
            self.backbone.model.requires_grad_(False)
            self.backbone.save_memory()
        else:
            super().start_learning()
        if self.stage != "text":
            self._fuse(ItemVectors.of(self.task, self.settings, self.settings.fusion.modalities, self.train_rows))

    def _fuse(self, vectors: ItemVectors) -> Fusion:
        if not vectors.widths:
            raise self._nothing_to_fuse()
        neutral = self.backbone.model.get_input_embeddings()(
            self.runner.tensor(self.tokenizer.answers(["."], False)[0])
        )
        self.fusion = fusion = Fusion(vectors, self.settings.fusion, neutral[-1].detach().float().cpu())
        fusion.to(device_of(self.settings))
        self.extra_fields = fusion.extra_fields
        self.tokenizer.slot_tokens = fusion.tokens
        self.runner.embed = fusion.embed
        return fusion

    def paced(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Gives a step's questions as the curriculum has them. Training without an end has none."""
        steps = self.settings.curriculum * self.steps
        if not (self.training and self.stage == self.stages[0] and 0 < steps < math.inf):
            return examples
        return [eased(example, self.steps_done / steps, self.steps_done) for example in examples]

    def supervised(self, examples: Sequence[Example]) -> tuple[list[Tokens], list[Tokens]]:
        return super().supervised(self.paced(examples))

    def features(self) -> list[str]:
        return self.fusion.names if self.fusion else []

    def save(self, folder: Path) -> None:
        super().save(folder)
        if self.fusion:
            save_file(self.fusion.state_dict(), folder / FILE)
            self.fusion.vectors.save(folder)

    def restore(self, folder: Path) -> None:
        stages = read_card(folder).training.get("stages", ["text"])
        if stages != ["fusion"]:
            self.backbone.load_adapter(folder)
        self.backbone.restore_prompting(folder)
        if stages != ["text"]:
            vectors = ItemVectors.restored(folder, self.task, self.settings, self.settings.fusion.modalities)
            load_weights(self._fuse(vectors), folder / FILE)
