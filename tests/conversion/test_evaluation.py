import json
import re
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import kl_div, one_hot
from transformers import AutoModelForCausalLM

from cqsa_conversion.convert import convert
from cqsa_conversion.evaluation.recall import found_by_depth, make_trials
from cqsa_conversion.evaluation.run import evaluate
from teachers import character_tokenizer, command, save_teacher

TOKENIZER, TEXT = character_tokenizer(), "The quick brown fox jumps over the lazy dog. " * 10


@pytest.fixture
def converted(source, tmp_path, brief_evaluation):
    convert(source, tmp_path / "hybrid", attention_layers=[1], window=8, tokens=0, device="cpu")
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "hybrid"


def test_the_figures_are_the_plain_ones(converted, source, tmp_path, device):
    result = evaluate(converted, source, data=[tmp_path / "text.txt"], tokens=999, device=device)
    ids = torch.tensor(TOKENIZER(TEXT).input_ids[:400]).view(2, 200)
    outputs = [AutoModelForCausalLM.from_pretrained(path)(ids, labels=ids) for path in (converted, source)]
    ours, theirs = (output.logits[:, :-1].flatten(0, 1).log_softmax(-1).detach() for output in outputs)
    expected = [output.loss.exp().item() for output in outputs]
    expected += [
        kl_div(ours, theirs, reduction="batchmean", log_target=True),
        ours.argmax(1).eq(theirs.argmax(1)).float().mean(),
    ]
    actual = [result.model.perplexity, result.teacher.perplexity, result.model.divergence, result.model.agreement]
    assert actual == pytest.approx(list(map(float, expected)), rel=1e-4)
    assert result.teacher.cache_bytes == 4 * 2 * 2 * 16 * 4 * 199 > result.model.cache_bytes


class Reader:
    """Answers from the latest `reach` characters, and gets the last digit of `misread` codes wrong."""

    device = torch.device("cpu")

    def __init__(self, reach, misread=False):
        self.reach, self.misread = reach, misread

    def __call__(self, ids, logits_to_keep, use_cache):
        seen, name = re.fullmatch(r"(.*)\nWhat is the (.*)\?.*", TOKENIZER.decode(ids[0]), re.DOTALL).groups()
        found = re.search(f"The {name} is (\\d+)", seen[-self.reach :])
        code = f"{int(found[1]) ^ self.misread}" if found else "00000"
        return SimpleNamespace(
            logits=one_hot(torch.tensor([TOKENIZER(f" {code}.").input_ids]), 97)[:, -logits_to_keep:]
        )


@pytest.mark.parametrize("keys", [1, 4])
def test_recall_counts_whole_answers_by_depth(keys):
    trials = make_trials(TOKENIZER, TOKENIZER(TEXT).input_ids, 4000, keys, 10)
    assert trials.ids.shape == (10, 4000) and TOKENIZER.decode(trials.ids[0]).count("Remember it.") == keys
    assert found_by_depth(Reader(4000), trials) == [2] * 5
    assert found_by_depth(Reader(1620), trials) == [0, 0, 0, 2, 2]
    assert found_by_depth(Reader(4000, misread=True), trials) == [0] * 5


def test_the_command_writes_figures_and_a_heat_map(converted, source, tmp_path):
    result = command(
        "evaluate", converted, "--teacher", source, "--lengths", "700,800", "--trials", 3, "--out", tmp_path / "figures"
    )
    for part in ("KL from the teacher", "Top-1", "4 keys in 700 tokens", "Cache after 188", "80-100%", "teacher wrote"):
        assert part in result.output
    saved = json.loads((tmp_path / "figures/evaluation.json").read_text())
    assert [sum(cell["tried"]) for cell in saved["teacher"]["recall"]] == [3] * 4
    assert (tmp_path / "figures/recall.png").read_bytes().startswith(b"\x89PNG")
    alone = command("evaluate", converted)
    assert alone.exit_code == 0 and "Perplexity" in alone.output and "Teacher" not in alone.output


def test_bad_requests_are_named(converted, source, tmp_path):
    (tmp_path / "short.txt").write_text("Hi")
    for cause, options in {
        "vocabularies": ["--teacher", save_teacher(tmp_path / "other", vocab_size=99)],
        "--lengths of": ["--lengths", 20],
        "such as 1024,4096": ["--lengths", "4K"],
        "only 3 tokens": ["--data", tmp_path / "short.txt"],
        "never overwritten": ["--out", source],
    }.items():
        result = command("evaluate", converted, *options)
        assert (result.exit_code, cause in result.output) == (1, True), result.output
