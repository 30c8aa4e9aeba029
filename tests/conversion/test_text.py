import csv
import gzip
import io
import json
import random
import re

import pyarrow
import pytest
import torch
from pyarrow import parquet

from cqsa_conversion import ConversionError
from cqsa_conversion.evaluation.recall import make_trials
from cqsa_conversion.text import drills
from cqsa_conversion.text.curriculum import Curriculum, Sizes
from cqsa_conversion.text.files import read_tokens
from cqsa_conversion.text.rows import render_chat
from cqsa_conversion.text.sample import sample_words
from cqsa_conversion.text.writing import REQUESTS, Writer
from hf_cqsa.streaming.cache import GrowingLayer
from streaming_cases import build
from teachers import character_tokenizer
from tiny import hybrid

TEXTS = ["007", "NA", "2020-01-01", 'Two lines,\n"quoted"', "=1+1", "<s> stays text"]
CHAT = "{% for each in messages %}<s>{{ each.role }}: {{ each.content }}</s>{% endfor %}"
CHAT += "{% if add_generation_prompt %}<s>assistant:{% endif %}"
TOKENIZER = character_tokenizer(chat_template=CHAT)


def read(*paths, limit=10_000, **options):
    return TOKENIZER.decode(read_tokens(paths, TOKENIZER, limit, **options).tolist())


def table(column):
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
        [["id", column], [], *enumerate(TEXTS[:3]), ["", ""], [9, " "], *enumerate(TEXTS[3:])]
    )
    return text.getvalue()


def json_lines(column):
    rows = [{"id": "a", "messages": None} | {column: text} for text in ["", *TEXTS[:3], None, *TEXTS[3:]]]
    return "\n" + "\n \n".join(map(json.dumps, [*rows, {}]))


@pytest.mark.parametrize(("mark", "newline", "column"), [("", "\n", "text"), ("\ufeff", "\r\n", " Text")])
@pytest.mark.parametrize("name", ["a.csv", "a [1] #2.CSV", "a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_files_as_people_save_them(name, mark, newline, column, tmp_path):
    path = tmp_path / name
    text = json_lines(column) if "json" in name else table(column)
    content = (mark + text.replace("\n", newline)).encode()
    path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    if name.endswith("parquet"):
        parquet.write_table(pyarrow.table({column: [None, *(x.replace("\n", newline) for x in TEXTS), ""]}), path)
    assert read(path) == "".join(f"{text}</s>" for text in TEXTS)
    assert TOKENIZER.bos_token_id not in read_tokens([path], TOKENIZER, 999)


def test_a_column_of_numbers_stays_text(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\n007\n1.50\n")
    assert read(path) == "007</s>1.50</s>"


def test_plain_text(tmp_path):
    (first := tmp_path / "a.txt").write_bytes("\ufeffOne\r\n\r\n \r\nTwo".encode())
    (second := tmp_path / "b.md").write_text("# Three\n")
    assert (read(first, second), read(first, second, limit=6)) == ("One\nTwo\n# Three\n", "One# T")
    assert read(second, first, limit=40) == "# Three\nOne\nTwo\n" and len(read(second, first, first, limit=23)) == 23


def test_half_an_emoji_is_replaced(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(r'{"text": "cut \ud83d"}')
    assert read(path) == "cut ?</s>"


def test_a_templates_date_does_not_move():
    dated = character_tokenizer(chat_template="{{ 'On ' + strftime_now('%d %b %Y') }}")
    assert render_chat(dated, [{"role": "user", "content": ""}]) == "On 15 Jan 2025"


@pytest.mark.parametrize(("needed", "kinds"), [("system", 3), ("tool", 2)])
def test_a_template_that_refuses_a_lone_user_turn(needed, kinds):
    demand = f"{{% if messages[0].role != '{needed}' %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    assert len(Writer(hybrid(layers="a"), character_tokenizer(chat_template=demand + CHAT), 400).jobs(5, 0)) == kinds


def test_chats_go_through_the_template(tmp_path):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "2020-01-01"},
    ]
    (path := tmp_path / "a.jsonl").write_text(
        json.dumps({"messages": chat, "text": "x"}) + '\n{"messages": [], "text": ""}'
    )
    assert read(path, column="Messages") == "<s>user: Hi</s><s>assistant: 2020-01-01</s>"
    with pytest.raises(ConversionError, match="no chat template"):
        read_tokens([path], character_tokenizer(chat_template=None), 99, "messages")


def test_a_hub_name_is_streamed(monkeypatch):
    calls = []
    monkeypatch.setattr(
        "datasets.load_dataset", lambda **options: calls.append(options) or iter(lambda: {"text": "ab"}, 0)
    )
    assert read("owner/set:part", limit=4) == "ab</s>a"
    read("owner/set::test", limit=1)
    assert calls.pop() == {"path": "owner/set", "name": None, "split": "test", "streaming": True}
    assert calls == [{"path": "owner/set", "name": "part", "split": "train", "streaming": True}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"text,Text\na,b\n", "more than one column"),
        ("a.csv", b"text,text\na,b\n", "more than one column"),
        ("a.csv", b"id;text\n1;a\n", "commas between"),
        ("a.csv", b"First line\nSecond line\n", "needs a header"),
        ("a.csv", b"text\nHello, world\n", "more cells"),
        ("a.csv", b"text\nHello\nHello, world\n", "line 3|more cells"),
        ("a.csv", b"text\n", "no text"),
        ("a.jsonl", b'{"text": "a", "messages": []}', "more than one column"),
        ("a.jsonl", b'{"body": "a"}', "body"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "Line 2"),
        ("a.jsonl", b'{"text": 5}', "int where text"),
        ("a.jsonl", b'{"messages": [{"from": "human"}]}', "role and a content"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "cannot be read"),
        ("a.jsonl.xz", b"\xfd7zXZ\0" + bytes(40), "cannot be read"),
        ("a.csv", b'messages\n"[{}]"', "chats as strings"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ("a.txt", "café".encode("cp1252"), "UTF-8"),
        ("a.txt", "text".encode("utf-16"), "UTF-8"),
        ("a.txt", b"", "no text"),
        ("a.parquet", b"text", "cannot be read"),
        ("a.xlsx", b"", "known kind"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConversionError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("seed", range(40))
def test_every_answer_of_a_drill_stands_earlier_in_its_row(seed):
    rng = random.Random(seed)
    text = rng.choices(range(90), k=rng.choice([8, 72, 73, 300, 2048]))
    ids, kinds = drills.with_drills(text, TOKENIZER, sample_words(), rng)
    recalls = list(map(bool, kinds))
    assert len(ids) == len(recalls) == len(text) and any(recalls) == (len(text) >= 72)
    row = bytes(ids)
    for answer in re.finditer(b"\1+", bytes(recalls)):
        assert row[answer.start() + 1 : answer.end() + 1] in row[: answer.start() + 1]


def test_drills_are_worded_unlike_the_evaluation():
    trial = TOKENIZER.decode(make_trials(TOKENIZER, [0], 600, 4, 1).ids[0])
    assert "secret code" in trial and not any(
        word in repr((drills.FORMS, drills.THINGS)) for word in ("secret", "code")
    )


def test_a_stage_ends_on_long_rows_and_uses_all_its_text():
    sizes, tokenizer = Sizes(2048, 128, 1024), character_tokenizer(opens=True)
    course = Curriculum(torch.arange(1000, 1064)[:, None].expand(-1, 128), sizes, tokenizer, 0)
    batches = [course.batch(step, range(20)) for step in range(20)]
    assert [rows.ids.shape[1] for rows in batches[-6:]] == [128, 1024, 128, 128, 1024, 1024]
    for rows in batches:
        assert rows.ids.numel() == 2048 and rows.ids[:, 0].eq(tokenizer.bos_token_id).all()
        assert rows.weights.sum() == pytest.approx(1)
    assert all((row > row.min()).sum() > 20 for row in course.rows(0, 2, 1024, 1, 0.5).weights)
    answers = TOKENIZER.decode(batches[-1].ids[:, 1:][batches[-1].certain[:, :-1]])
    assert re.fullmatch(r"( \w{4,8})+", answers)
    seen = torch.cat([rows.ids.flatten() for rows in batches])
    assert set(seen[seen >= 1000].tolist()) == set(range(1000, 1064))


@pytest.mark.parametrize("family", ["llama", "mistral", "window"])
def test_writing_allocates_its_cache_once(family, device, monkeypatch):
    writer, sizes, update = Writer(build(family, device), TOKENIZER, 40), set(), GrowingLayer.update

    def noting(layer, *args, **kwargs):
        keys, values = update(layer, *args, **kwargs)
        sizes.add(keys.untyped_storage().nbytes())
        return keys, values

    monkeypatch.setattr(GrowingLayer, "update", noting)
    text = writer.prose(3, "seed")
    assert len(sizes) == (family != "mistral")  # a sliding window does not grow
    monkeypatch.setattr(writer, "_cache", lambda: None)
    assert torch.equal(text, writer.prose(3, "seed"))


def test_a_chat_model_writes_prose_chats_and_answers_about_passages(device):
    writer, state = Writer(hybrid(device, "a"), TOKENIZER, 256), torch.get_rng_state()
    jobs = list(writer.jobs(5, 0).values())
    prose, chats, readings = (TOKENIZER.batch_decode(rows) for rows in (job() for job in jobs))
    assert len({*prose, *chats, *readings}) == 6 and torch.equal(state, torch.get_rng_state())
    assert not prose[0].startswith("<s>") and all(text.startswith("<s>user: ") for text in chats + readings)
    assert all(any(f"{request}</s><s>assistant:" in text for request in REQUESTS) for text in readings)
    assert TOKENIZER.batch_decode(jobs[1]()) == chats and jobs[2]().shape == (2, 256)
