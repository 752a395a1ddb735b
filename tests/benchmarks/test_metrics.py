import random

import numpy as np
import pytest
from rouge_score.rouge_scorer import RougeScorer
from scipy.stats import binomtest
from seqeval.metrics import classification_report
from sklearn.metrics import accuracy_score, f1_score

from benchmarks.config import Request, resolve
from benchmarks.scoring.measure import Measure
from benchmarks.scoring.statistics import estimates, holm, paired


def measure(task):
    return Measure(resolve(Request.of(task=task)).tasks[task])


def totals(own, predictions, targets, **more):
    pairs = zip(predictions, targets, strict=True)
    return sum(
        own.counts([{"prediction": p, "target": t, "valid": p is not None, "inputs": {}, **more}]) for p, t in pairs
    )


def scores(task, predictions, targets, **more):
    own = measure(task)
    return {name: float(value) for name, value in own.values(totals(own, predictions, targets, **more)).items()}


@pytest.mark.parametrize("seed", range(5))
def test_label_scores_equal_scikit_learns_with_invalid_answers_and_an_absent_label(seed):
    draw, labels = random.Random(seed), ["Exact", "Substitute", "Complement", "Irrelevant"]
    targets, predictions = draw.choices(labels[:3], k=40), draw.choices([*labels[:3], None], k=40)
    written = [prediction or "invalid" for prediction in predictions]
    assert scores("esci", predictions, targets) == pytest.approx(
        {
            "micro_f1": accuracy_score(targets, written),
            "macro_f1": f1_score(targets, written, labels=labels[:3], average="macro"),
            "valid_ratio": 1 - predictions.count(None) / 40,
        }
    )


@pytest.mark.parametrize("seed", range(5))
def test_span_scores_equal_seqevals(seed):
    draw, tags = random.Random(seed), ["O", "B-color", "I-color", "B-UoM", "I-UoM"]
    targets = [draw.choices(tags, k=draw.randint(1, 5)) for _ in range(40)]
    predictions = [[tag if draw.random() < 0.7 else draw.choice(tags) for tag in row] for row in targets]
    report, own = classification_report(targets, predictions, output_dict=True), measure("queryner")
    ours = {
        "micro avg": scores("queryner", predictions, targets),
        **own.details(totals(own, predictions, targets))["by_class"],
    }
    for kind in ("micro avg", "color", "UoM"):
        expected = [report[kind][name] for name in ("precision", "recall", "f1-score")]
        assert [ours[kind][name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)


def test_an_inside_tag_after_outside_starts_a_span():
    assert scores("queryner", [["O", "I-color"]], [["O", "B-color"]])["f1"] == 1


def test_rouge_on_ascii_is_the_mean_of_rouge_scores():
    predictions = ["It's a_good kettle.\nBoils 1.5L fast!", "nothing alike", ""]
    targets = ["Boils fast, 1.5l.\nIt's a good KETTLE", "a kettle", "a kettle"]
    theirs = [RougeScorer(["rouge1", "rougeL"]).score(t, p) for p, t in zip(predictions, targets, strict=True)]
    for name in ("rouge1", "rougeL"):
        assert scores("amasum", predictions, targets)[name] == pytest.approx(
            np.mean([s[name].fmeasure for s in theirs])
        )


@pytest.mark.parametrize(
    ("prediction", "target", "expected"),
    [
        ("赤いやかん", "赤いやかん", 1),
        ("赤い", "青い", 0.5),
        ("año", "año", 1),
        ("año", "a o", 0),
        ("किताब", "कीताब", 0),
    ],
)
def test_rouge_keeps_other_scripts(prediction, target, expected):
    assert scores("amasum", [prediction], [target])["rougeL"] == expected


@pytest.mark.parametrize(
    ("output", "invented"), [("1200 W, 1.50 l", 0), ("No figures.", 0), ("Holds 5 l", 1), ("120 W", 1)]
)
def test_invented_numbers(output, invented):
    inputs = {"title": "Kettle 1.5L", "bullets": ["1,200 watts"]}
    assert scores("descriptions", [output], ["x"], inputs=inputs)["invented_numbers"] == invented


def share(totals):
    return {"share": totals[..., 0] / totals[..., 1]}


@pytest.mark.parametrize("right", [0, 50, 200])
def test_independent_answers_get_wilsons_interval(right):
    ours = estimates(np.array([[row < right, 1] for row in range(200)], dtype=float), share)["share"]
    theirs = binomtest(right, 200).proportion_ci(method="wilson")
    assert (ours["low"], ours["high"]) == pytest.approx((theirs.low, theirs.high), abs=0.004)
    assert ours["high"] > ours["low"]


def clustered(draw, skill, sizes):
    return np.stack([draw.binomial(sizes, skill), sizes], axis=1).astype(float)


@pytest.mark.parametrize(
    ("groups", "mean", "least"), [(30, 0.45, 0.93), (120, 0.45, 0.93), (120, 0.9, 0.93), (30, 0.9, 0.9)]
)
def test_intervals_cover_the_truth_about_95_times_in_100(groups, mean, least):
    """The last case is the hardest: a small sample often lacks the few groups that hold most of the errors."""
    draw, covered = np.random.default_rng(0), []
    for _ in range(1000):
        counts = clustered(draw, draw.beta(4 * mean, 4 * (1 - mean), groups), draw.integers(5, 80, groups))
        interval = estimates(counts, share)["share"]
        covered.append(interval["low"] <= mean <= interval["high"])
    print(f"coverage {np.mean(covered):.3f}")
    assert least <= np.mean(covered) <= 0.98


def test_equal_systems_differ_5_times_in_100_and_unequal_ones_mostly():
    draw = np.random.default_rng(0)

    def rejections(advantage, trials):
        p_values = []
        for _ in range(trials):
            ease, sizes = draw.uniform(0.2, 0.7, 30), draw.integers(5, 80, 30)
            both = [clustered(draw, ease + draw.uniform(-0.1, 0.1, 30) + edge, sizes) for edge in (0, advantage)]
            p_values.append(paired(*both, lambda totals: share(totals)["share"])[1])
        return np.mean(np.array(p_values) <= 0.05)

    false_alarms = rejections(0, 600)
    print(f"false alarms {false_alarms:.3f}")
    assert 0.025 <= false_alarms <= 0.075
    assert rejections(0.1, 50) > 0.8


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_recall_and_ndcg_equal_scikit_learns(loaded):
    from sklearn.metrics import ndcg_score, top_k_accuracy_score

    from benchmarks.scoring.metrics.rankings import TargetRank

    random, scorer = np.random.default_rng(0), TargetRank(loaded("rerank").settings)
    scores, targets = random.random((200, 25)), random.integers(25, size=200)
    samples = [
        {"prediction": list(np.argsort(-row)), "target": target} for row, target in zip(scores, targets, strict=True)
    ]
    values = scorer.values(np.sum([scorer.counts(sample) for sample in samples], axis=0))
    for cut in (1, 5, 10, 20):
        assert values[f"ndcg@{cut}"] == pytest.approx(ndcg_score(np.eye(25)[targets], scores, k=cut))
        assert values[f"recall@{cut}"] == pytest.approx(top_k_accuracy_score(targets, scores, k=cut, labels=range(25)))
    assert not any(scorer.counts({"prediction": [None, "b"], "target": "a"})[:-1])
    assert scorer.values(np.array(scorer.counts({"prediction": [None, None, "a"], "target": "a"})))["ndcg@5"] == 0.5
