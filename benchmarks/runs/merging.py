"""`lightning merge`: from several checkpoints to one."""

import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.config import Request
from benchmarks.layers import merged, validated
from benchmarks.migrate import card_prompt
from datamodules import seen
from datamodules.errors import UserError
from datamodules.files.outputs import check_folder, output_folder
from datamodules.section import Section, Use
from lit_modules.adapters.card import FILE, Base, Card, read_card, weights_hash
from lit_modules.adapters.factors import write_factors
from lit_modules.adapters.merge import merge_layers, read_layers, weights_for
from lit_modules.pretrained import locate
from lit_modules.settings import LanguageModelSettings, MergeSettings, Seed, check_merge_method

LOADING_KEYS = LanguageModelSettings.keys_for(Use.STORED) & LanguageModelSettings.keys_for(Use.WEIGHTS)
METHOD_SETTINGS = {
    "ties": {"density"},
    "dare": {"density"},
    "tuned": {"examples", "shrinkage", "epochs", "learning_rate"},
}


class _Options(Section):
    merging: MergeSettings = MergeSettings()
    seed: Seed = 0


def _same_base(first: Base, second: Base) -> bool:
    """A plain PEFT folder records no revision, only its base's name or path."""
    if first.model == second.model and not (first.revision and second.revision):
        return True
    revisions = [
        base.revision or (locate(base.model).revision if Path(base.model, "config.json").exists() else None)
        for base in (first, second)
    ]
    return revisions[0] is not None and revisions[0] == revisions[1]


def _joint_card(folders: Sequence[Path]) -> Card:
    """What the adapters have in common, which must be their base and each task's prompt."""
    cards = [read_card(folder) for folder in folders]
    joint = Card(base=max((card.base for card in cards), key=lambda base: bool(base.revision)))
    for folder, card in zip(folders, cards, strict=True):
        if card.model_kind != "causal":
            raise UserError(f"{folder} was trained by '{card.method}', and is more than a LoRA adapter. Leave it out.")
        if not _same_base(card.base, joint.base):
            raise UserError(
                f"{folder} was trained on {card.base}, and another adapter on {joint.base}. Merge adapters of one base."
            )
        for task, prompt in card.prompts.items():
            joint.prompts.setdefault(task, prompt)
            if card_prompt(joint, task)["prompt"] != card_prompt(card, task)["prompt"]:
                raise UserError(
                    f"{folder} and another adapter learnt {task} from different prompts. Train them on one."
                )
        joint.examples = card.examples | joint.examples
        joint.splits = card.splits | joint.splits
        joint.split_seed = joint.split_seed or card.split_seed
        joint.training = {
            key: card.training[key] for key in sorted(LOADING_KEYS) if key in card.training
        } | joint.training
        joint.parents.append(weights_hash(folder))
        joint.fit_seconds += card.fit_seconds
        joint.peak_memory_mb = max(joint.peak_memory_mb, card.peak_memory_mb)
    for task in joint.examples:
        records = [card.seen.get(task) for card in cards if task in card.examples]
        if None not in records:
            joint.seen[task] = seen.packed(seen.unpacked(filter(None, records)))
    return joint


def merge_adapters(
    adapters: Sequence[str | Path], method: str, out: str | Path | None, request: Request, force: bool = False
) -> Path:
    """Returns the merged adapter's folder. The same merge is made only once."""
    check_merge_method(method)
    folders = [Path(adapter) for adapter in adapters]
    if len(folders) < (1 if method == "svd" else 2):
        raise UserError("A merge needs at least two adapters.")
    card = _joint_card(folders)
    given = merged(request.profile(), *request.layers)
    options = validated(_Options, {key: given[key] for key in _Options.model_fields if key in given})
    weights_for(len(folders), options.merging)
    used = options.merging.model_dump(include={"weights", "rank", *METHOD_SETTINGS.get(method, ())})
    card.merge = {"method": method, "seed": options.seed, **used}
    config, layers = read_layers(folders)
    if method == "tuned":
        from benchmarks.runs.tuning import Tuning

        tuning = Tuning(card, request, config, layers)
        card.merge |= tuning.identity()

    folder = Path(out).resolve() if out else card.folder()
    if (folder / FILE).exists() and read_card(folder).folder() == card.folder():
        return folder
    check_folder(folder, force)
    if method == "tuned":
        factors = tuning.fit()
        card.seen |= {f"{name}/tuned": seen.packed(task.learnt_from()) for name, task in tuning.data.tasks.items()}
    else:
        start = time.perf_counter()
        factors = merge_layers(layers, method, options.merging, options.seed)
        card.merge_seconds = time.perf_counter() - start
    card.fit_seconds += card.merge_seconds
    with output_folder(folder, force) as draft:
        write_factors(draft, factors, config)
        card.write(draft)
    return folder
