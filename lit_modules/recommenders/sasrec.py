"""`sasrec`: SASRec with a cross-entropy over the whole catalogue."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from datamodules.errors import UserError
from datamodules.examples import Example
from datamodules.purchases import Purchases
from datamodules.task import Task
from datamodules.whole_catalogue import narrowed
from lit_modules.answer import Answer
from lit_modules.features.vectors import item_keys, load_weights, read_weights
from lit_modules.hardware import device_of
from lit_modules.learner import Learner
from lit_modules.recommenders import related
from lit_modules.recommenders.evidence import blocks
from lit_modules.recommenders.sasrec_network import CatalogueCrossEntropy, SasRecNetwork
from lit_modules.recommenders.settings import SasRecSettings

FILE = "model.safetensors"
KEYS = "items.safetensors"


def next_purchases(history: Purchases, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives a user's latest purchases before the last order, and for each a random item of the order after it."""
    given = history[history.ages > 0][-length:]
    rising = -history.ages
    first = rising.searchsorted(1 - given.ages)
    stop = rising.searchsorted(1 - given.ages, "right")
    shares = torch.rand(len(given), dtype=torch.float64).numpy()
    return given.items, history.items[first + (shares * (stop - first)).astype(int)]


class SasRec(Learner):
    """A training question stands for its user: every position of the history learns what came next."""

    Settings = SasRecSettings
    settings: SasRecSettings
    formats = ("ranking",)
    needs_model = False
    ranks_catalogue = True

    @property
    def task(self) -> Task:
        return self.only_task()

    def check(self) -> None:
        if not self.task.catalogue.histories:
            raise UserError(f"'{self.name}' needs purchases in sequence, and {self.task.name} has none. Use boosted.")

    def inputs(self) -> dict[str, Any]:
        return {"purchases": self.task.catalogue.purchases.fingerprint}

    def stage_hyperparameters(self) -> list[dict[str, Any]]:
        data = {"catalogue": self.task.catalogue.fingerprint, **self.inputs()}
        return [stage | data for stage in super().stage_hyperparameters()]

    def start_learning(self) -> None:
        self.network = SasRecNetwork(len(self.task.catalogue.ids), self.settings.sasrec)
        self.to(device_of(self.settings))

    def save(self, folder: Path) -> None:
        save_file(self.network.state_dict(), folder / FILE)
        save_file({"keys": item_keys(self.task.catalogue)}, folder / KEYS)

    def restore(self, folder: Path) -> None:
        if not torch.equal(read_weights(folder / KEYS)["keys"], item_keys(self.task.catalogue)):
            raise UserError(f"{folder} holds a row for each item of another catalogue. Pass that one to --data.")
        self.start_learning()
        load_weights(self.network, folder / FILE)

    def export(self, folder: Path) -> None:
        save_file(self.network.state_dict(), folder / FILE)
        related.write_related(self, folder)

    def usage(self) -> str:
        return f"{related.USAGE}\n\n`{FILE}` holds the weights. Row n of `items.weight` is row n of `{related.ITEMS}`."

    def _joined(self, rows: Sequence[Any]) -> Tensor:
        return torch.from_numpy(np.concatenate(rows)).to(self.device)

    def _states(self, histories: Sequence[Any]) -> Tensor:
        return self.network(self._joined(histories), torch.tensor(list(map(len, histories)), device=self.device))

    def _last_states(self, examples: Sequence[Example]) -> Tensor:
        length = self.settings.sasrec.max_history
        histories = [self.task.catalogue.rows(example.fields["context_ids"][-length:]) for example in examples]
        return self._states(histories)[np.cumsum(list(map(len, histories))) - 1]

    def losses(self, examples: Sequence[Example]) -> Iterator[Tensor]:
        catalogue = self.task.catalogue
        if self.training:
            histories = (catalogue.purchases.of_basket(catalogue.basket_numbers[example.group]) for example in examples)
            pairs = [next_purchases(history, self.settings.sasrec.max_history) for history in histories]
            positions = sum(len(given) for given, _ in pairs)
            if not (shard := [pairs[number] for number in self.shard(len(pairs))]):
                return
            states = self._states([given for given, _ in shard])
            targets = self._joined([following for _, following in shard])
        else:
            positions = len(examples)
            states = self._last_states(examples)
            targets = self._joined([catalogue.rows(example.target for example in examples)])
        yield CatalogueCrossEntropy.apply(states, self.network.items.weight, targets) / positions

    @torch.no_grad()
    def answer(self, task: Task, examples: Sequence[Example]) -> list[Answer]:
        answers = []
        for block in blocks(examples):
            scores = (self._last_states(block) @ self.network.items.weight.T).log_softmax(1).cpu().numpy()
            for example, row in zip(block, scores, strict=True):
                listed, chosen = narrowed(task.catalogue, example, row)
                answers.append(Answer.scored(task, listed, chosen.tolist()))
            self.on_progress(len(block))
        return answers
