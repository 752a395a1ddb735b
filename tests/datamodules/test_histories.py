import ast
import gzip
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from PIL import Image

from datamodules.catalogue import clean_title
from datamodules.errors import UserError
from datamodules.files.media import MediaFiles, open_photo
from datamodules.formats.title_lists import best_list, read_ranking

META, REVIEWS = "meta_Demo.json.gz", "reviews_Demo_5.json.gz"


def records(path):
    return [ast.literal_eval(line) for line in gzip.decompress(path.read_bytes()).decode().splitlines()]


def write(path, rows, spell=json.dumps):
    path.parent.mkdir(exist_ok=True)
    text = "".join(spell(row) + "\r\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def by_user(folder):
    users = {}
    for review in records(folder / REVIEWS):
        users.setdefault(review["reviewerID"], []).append(review["asin"])
    return users


def test_the_last_purchase_is_tested_and_training_never_sees_it(loaded, demo):
    users = by_user(folder := demo("histories"))
    task = loaded("rerank", data=folder, limit="all", train_size="all", method="per-candidate")
    assert len(task.test) == 240
    for question in task.test:
        fields = question.fields
        assert [*fields["context_ids"], question.target] == users[question.id]
        assert set(fields["candidate_ids"]) & set(users[question.id]) == {question.target}
        assert len(set(fields["candidates"])) == 10
    catalogue = task.catalogue
    kept = catalogue.baskets_without((question.group, question.target) for question in task.train)
    for question in task.train:
        assert [*question.fields["context_ids"], question.target] == users[question.id.split("/")[0]][:-1]
        row = kept[[catalogue.basket_numbers[question.group]]].indices
        assert sorted(row) == sorted(catalogue.rows(question.fields["context_ids"]))


def test_statistics_count_all_users_and_the_tested_ones(loaded, cli, demo):
    users = by_user(folder := demo("histories"))
    tested = [users[question.id] for question in loaded("rerank", data=folder, limit=9).test]
    output = cli("data", "--task", "rerank", "--profile", "smoke", "--data", folder, "--limit", 9)[1]
    lines = [" ".join(line.replace(",", "").split()) for line in output.splitlines()]
    for name, histories in (("all", list(users.values())), ("tested", tested)):
        items, bought = len({item for own in histories for item in own}), sum(map(len, histories))
        sparsity = 100 * (1 - bought / len(histories) / items)
        assert f"{name} users {len(histories)} {items} {bought} {sparsity:.2f}" in lines


def test_the_three_layouts_give_the_same_histories(loaded, demo):
    folder = demo("histories")
    meta, reviews = records(folder / META), records(folder / REVIEWS)
    write(
        Path("new/meta_Demo.jsonl.gz"),
        [{"parent_asin": p["asin"], "title": p["title"], "images": [{"large": "http://a/b.jpg"}]} for p in meta],
    )
    write(
        Path("new/Demo.jsonl"),
        [
            {
                "user_id": r["reviewerID"],
                "asin": "variant",
                "parent_asin": r["asin"],
                "timestamp": 1000 * r["unixReviewTime"],
            }
            for r in reviews
        ],
    )
    write(Path("p5/meta.json.gz"), meta, repr)
    number = {product["asin"]: n for n, product in enumerate(meta, start=1)}
    write(Path("p5/datamaps.json"), [{"id2item": {n: asin for asin, n in number.items()}}])
    write(
        Path("p5/sequential_data.txt"),
        [[user[1:], *(str(number[i]) for i in own)] for user, own in by_user(folder).items()],
        " ".join,
    )
    tasks = [loaded("rerank", data=place, limit="all") for place in (folder, "new", "p5")]
    raw, new, p5 = (sorted((q.fields["context"], q.target) for q in task.test) for task in tasks)
    assert raw == new == p5
    assert tasks[1].catalogue.photos.places[0] == "http://a/b.jpg"


def test_ties_in_time_do_not_depend_on_the_order_of_the_file(loaded, demo):
    folder = demo("histories")
    reviews = [review | {"unixReviewTime": 1} for review in records(folder / REVIEWS)]
    tests = []
    for seed in (0, 1):
        write(folder / REVIEWS, random.Random(seed).sample(reviews, len(reviews)))
        tests.append(list(loaded("rerank", data=folder, limit="all").test))
    assert tests[0] == tests[1]
    assert 0.1 < sum(q.target > max(q.fields["context_ids"]) for q in tests[0]) / 240 < 0.35


def test_metadata_is_never_run_and_a_cut_file_is_named(loaded, demo):
    folder = demo("histories")
    write(folder / META, ["{'asin': 'DEMO00000', 'title': __import__('os').mkdir('sprung')}"], str)
    with pytest.raises(UserError, match=r"meta_Demo.json.gz, line 1 is not a plain record"):
        loaded("rerank", data=folder)
    assert not Path("sprung").exists()
    (folder / REVIEWS).write_bytes((folder / REVIEWS).read_bytes()[:900])
    with pytest.raises(UserError, match=r"reviews_Demo_5.json.gz is cut off"):
        loaded("rerank", data=folder)


def test_the_official_files_come_from_a_mirror(loaded, demo, serve, monkeypatch):
    folder = demo("histories")
    for name in (META, REVIEWS):
        Path(name.replace("Demo", "Beauty")).write_bytes((folder / name).read_bytes())
    monkeypatch.setenv("AISLEBENCH_MIRROR", serve(SimpleHTTPRequestHandler))
    monkeypatch.setenv("AISLEBENCH_CACHE", str(Path("cache").resolve()))
    fetched, local = loaded("amazon_beauty", data="official"), loaded("amazon_beauty", data=folder)
    assert list(fetched.test) == list(local.test)


def test_photos_are_fetched_together_and_once(serve):
    Image.new("RGB", (8, 8), "red").save("red.png")
    asked, busy, most = [], set(), []

    class Shop(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            busy.add(threading.get_ident())
            time.sleep(0.05)
            most.append(len(busy))
            busy.discard(threading.get_ident())
            self.send_response({"/dead": 404, "/shy": 403}.get(self.path, 200))
            self.send_header("Content-Length", str(Path("red.png").stat().st_size + 9 * (self.path == "/cut")))
            self.end_headers()
            self.wfile.write(Path("red.png").read_bytes())

    home = serve(Shop)
    places = [
        *(f"{home}/{name}" for name in (*range(8), 0, "dead", "shy", "cut")),
        None,
        "../red.png",
        str(Path("red.png").resolve()),
    ]
    Path("data").mkdir()
    for _ in range(2):
        found = MediaFiles(list(map(str, range(15))), places, Path("data").resolve()).gather(range(15))
        assert sorted(found) == list(range(9))
    assert max(most) > 3
    assert sorted(path for path in set(asked) if asked.count(path) > 1) == ["/cut", "/shy"]


def test_awkward_photos_come_out_upright_and_in_rgb():
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save("cmyk.jpg")
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("clear.png")
    Image.new("P", (8, 8), 0).save("clear.gif", transparency=0)
    Image.new("I;16", (8, 8), 32896).save("deep.png")
    for name, colour in {
        "cmyk.jpg": (255, 0, 0),
        "clear.png": (255,) * 3,
        "clear.gif": (255,) * 3,
        "deep.png": (128,) * 3,
    }.items():
        assert open_photo(name).getpixel((4, 4)) == pytest.approx(colour, abs=3)
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (4000, 2000)).save("turned.jpg", exif=exif)
    assert open_photo("turned.jpg").size == (512, 1024)
    Image.new("1", (12_000, 12_000)).save("huge.png")
    Path("cut.jpg").write_bytes(Path("turned.jpg").read_bytes()[:2000])
    Path("page.jpg").write_text("<html>")
    assert [open_photo(name) for name in ("huge.png", "cut.jpg", "page.jpg", "none.jpg")] == [None] * 4


TITLES = [
    'Tom & Jerry 12" Plush Toy, Grey',
    "Red Kettle",
    "Red Kettle Deluxe: 2 L",
    "Trail Shoe 20 for Women by Norvik",
    "3.5 mm Cable.",
]


@pytest.mark.parametrize(
    ("output", "ranking"),
    [
        ("1. Red Kettle\n2) **red kettle deluxe: 2 l**\n3: 'Tom &amp; Jerry 12&quot; Plush Toy, Grey'", [1, 2, 0]),
        ("1. Blue Tent\n2. Red Kettle\n3. Red Kettle\n4. Blue Tent\n5. 3.5 mm Cable", [None, 1, 4]),
        ("1. Trail Shoe 20...\n2. Tom & Jerry\n3. Red", [3, 0, None]),
        ("1. Trail Shoe 21 for Women by Norvik\n2. Trail Shoe 20 for Womem by Norvik", [None, 3]),
        (
            "1. Red Kettle - you like tea\n   - It is red.\n\n2. Red Kettle Stand\n3. Red Kettle Deluxe: 2 L (large)",
            [1, None, 2],
        ),
        ("Step by step:\n1. You own a Red Kettle.\n2. So tea.\n\nRanking:\n1. 3.5 mm Cable.\n2. Red Kettle", [4, 1]),
        ("Given:\n1. Red Kettle\n2. 3.5 mm Cable.\nRanked:\n1. 3.5 mm Cable.\n2. Red Kettle", [4, 1]),
        ("Here they are:\nBlue Tent\n3.5 mm Cable.\nRed Kettle\nI hope this helps!", [None, 4, 1]),
        ('{"why": "tea", "items": ["Blue Tent", "Tom & Jerry 12\\" Plush Toy, Grey", "Red Kettle"]}', [None, 0, 1]),
        ("1. Red Kettle 2. 3.5 mm Cable. 3. Blue Tent", [1, 4, None]),
        ("- Blue Tent\n- Red Kettle", [None, 1]),
    ],
)
def test_lists_as_models_write_them(output, ranking):
    assert read_ranking(output, TITLES) == ranking


@pytest.mark.parametrize("seed", range(30))
def test_any_order_in_any_style_parses_back(seed):
    chance = random.Random(seed)
    words = ["Red", "1.", "Kettle", "2)", "(XL)", "&", "Men's", '12"', "-", "茶壶", "3.5", "Set:", "a,b"]
    titles = [f"{' '.join(chance.choices(words, k=chance.randint(1, 5)))} no{n}" for n in range(10)]
    order = chance.sample(range(10), chance.randint(2, 10))
    style = chance.choice(["{n}. {t}", "{n}) **{t}**", "* {t}", '"{t}",', "{t}"])
    output = "Sure, here it is:\n\n" + "\n".join(
        style.format(n=n + 1, t=titles[place]) for n, place in enumerate(order)
    )
    assert read_ranking(output, titles) == order


def test_real_answers_of_gpt4v(shared):
    entries = resolved = 0
    for line in gzip.decompress((shared / "amazon/gpt4v_answers.jsonl.gz").read_bytes()).splitlines()[::5]:
        case = json.loads(line)
        titles, answer = [clean_title(title) for title in case["candidates"]], case["answer"]
        written = json.loads(answer[answer.index("{") : answer.rindex("}") + 1])["recommendations"]
        for title, (_, place) in zip(map(clean_title, written), best_list(answer, titles), strict=True):
            assert title not in titles or titles[place].lower() == title.lower()
            entries, resolved = entries + 1, resolved + (place is not None)
    assert resolved / entries > 0.95
