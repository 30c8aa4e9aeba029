"""Reads the user's data, through the `datasets` library. It is streamed, so no copy is left in a cache."""

import array
import contextlib
import glob
import itertools
import json
import lzma
import os
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from cqsa_conversion import ConversionError
from cqsa_conversion.text.rows import encode, render_chat

# A method of `IterableDataset`, and its options.
Reader = tuple[str, dict[str, Any]]
LINES: Reader = ("from_text", {})
# Left to itself, pandas would take NA and 007 for other things than text, and a surplus cell for a row's name.
TABLE = {"na_filter": False, "converters": dict.fromkeys(range(4096), str), "index_col": False}
PLAIN, JSON_LINES = (".txt", ".md"), (".jsonl", ".json")
# JSON is read as lines too: Arrow would turn texts that look like dates into dates.
READERS: dict[str, Reader] = dict.fromkeys(PLAIN + JSON_LINES, LINES) | {
    ".csv": ("from_csv", TABLE),
    ".parquet": ("from_parquet", {}),
}
COMPRESSIONS = (".gz", ".bz2", ".xz")
HUB_NAME = re.compile(r"(?P<path>[\w.-]+/[\w.-]+)(:(?P<name>[\w.-]+)?(:(?P<split>\w+))?)?")
COLUMNS = ("text", "messages")
LINES_AT_ONCE, CHARACTERS_AT_ONCE = 1000, 2**18


def read_tokens(
    sources: Sequence[str | Path], tokenizer: PreTrainedTokenizerBase, limit: int, column: str | None = None
) -> Tensor:
    """The first tokens of each source, one after another. Each has an equal share of what is left of `limit`."""
    tokens = array.array("i")
    for index, source in enumerate(map(str, sources)):
        start = len(tokens)
        with _explained(source):
            pieces = itertools.chain.from_iterable(_pieces(source, tokenizer, column))
            tokens.extend(itertools.islice(pieces, max((limit - start) // (len(sources) - index), 1)))
        if len(tokens) == start:
            raise ConversionError(f"{source} holds no text. Name other data.")
    return torch.frombuffer(tokens, dtype=torch.int32) if tokens else torch.zeros(0, dtype=torch.int32)


def display_name(source: str | Path) -> str:
    """For files that get published, which should not show the user's folders."""
    return os.path.basename(os.path.abspath(source)) if Path(source).exists() else str(source)


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Length of header")  # pandas would drop the surplus cells
            yield
    except ConversionError:
        raise
    except UnicodeError as error:
        raise ConversionError(f"{source} is not UTF-8 text. Save it as UTF-8: {error}") from None
    except TemplateError as error:
        raise ConversionError(f"The model's chat template refuses a chat in {source}; correct it: {error}") from None
    except Warning:
        raise ConversionError(f"{source} has rows with more cells than its header. Put texts in quotes.") from None
    except (OSError, ValueError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ConversionError(f"{source} cannot be read as data; check its name and its format: {error}") from None


def _pieces(source: str, tokenizer: PreTrainedTokenizerBase, column: str | None) -> Iterator[list[int]]:
    path = Path(source)
    suffix = (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix.lower()
    rows, boundary = _rows(source, suffix), [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if suffix in PLAIN:
        lines = filter(str.strip, _lines(rows))
        while chunk := list(itertools.islice(lines, LINES_AT_ONCE)):
            yield from _as_text(tokenizer, "\n".join(chunk) + "\n")
        return
    for row in _parsed(_lines(rows), source) if suffix in JSON_LINES else rows:
        name = _column(row, column, source) if any(row.values()) else ""
        value = row.get(name)
        if isinstance(value, list) and value:
            yield _as_chat(tokenizer, value, source)
        elif isinstance(value, str) and value.lstrip().startswith("[") and name.strip().lower() == "messages":
            raise ConversionError(f"{source} has its chats as strings. Save them as lists, in JSON Lines or Parquet.")
        elif isinstance(value, str) and value.strip():
            yield from _as_text(tokenizer, value)
            yield boundary
        elif value and not isinstance(value, str):
            raise ConversionError(f"{source} has a {type(value).__name__} where text belongs. Name another --column.")


def _rows(source: str, suffix: str) -> Iterable[dict[str, Any]]:
    import datasets  # takes seconds, and most conversions need none

    path = Path(source)
    if path.is_file() and suffix in READERS:
        # Not `load_dataset`, which reports each call to a server.
        reader, options = READERS[suffix]
        return getattr(datasets.IterableDataset, reader)(glob.escape(str(path.resolve())), **options)
    if path.exists():
        raise ConversionError(f"{source} is not a file of a known kind. Name files that end in {', '.join(READERS)}.")
    if suffix in READERS or not (name := HUB_NAME.fullmatch(source)):
        raise ConversionError(f"There is no file {source}. Name one, or a Hub data set as owner/name[:config[:split]].")
    return datasets.load_dataset(path=name["path"], name=name["name"], split=name["split"] or "train", streaming=True)


def _lines(rows: Iterable[dict[str, str]]) -> Iterator[str]:
    """Files that were joined have byte-order marks in the middle too."""
    return (row["text"].removeprefix("\ufeff") for row in rows)


def _parsed(lines: Iterable[str], source: str) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        row = None
        with contextlib.suppress(json.JSONDecodeError):
            row = json.loads(line.strip() or "{}")
        if not isinstance(row, dict):
            raise ConversionError(f'Line {number} of {source} is no JSON object. Write one {{"text": ...}} a line.')
        yield row


def _column(row: dict[str, Any], wanted: str | None, source: str) -> str:
    if wanted in row:
        return wanted
    names = COLUMNS if wanted is None else (wanted.lower(),)
    # pandas numbers the repeats of a header.
    found = [name for name in row if name.strip().lower().removesuffix(".1") in names]
    found = [name for name in found if row[name] is not None] or found[:1]
    if len(found) != 1:
        problem = "more than one column" if found else "no column"
        raise ConversionError(
            f"{source} has {problem} named {' or '.join(names)}; its columns are {list(row)}. "
            "Name one with --column. A CSV file needs a header, and commas between its columns."
        )
    return found[0]


def _clean(text: str) -> str:
    """Half an emoji, which JSON can hold and a tokenizer cannot, becomes a question mark."""
    return text.replace("\r\n", "\n").encode(errors="replace").decode()


def _as_text(tokenizer: PreTrainedTokenizerBase, text: str) -> Iterator[list[int]]:
    """A special token that is spelt out in the text stays text."""
    text = _clean(text)
    for start in range(0, len(text), CHARACTERS_AT_ONCE):
        part = text[start : start + CHARACTERS_AT_ONCE]
        yield tokenizer(part, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids


def _as_chat(tokenizer: PreTrainedTokenizerBase, messages: list[Any], source: str) -> list[int]:
    if not all(isinstance(each, dict) and each.get("role") and "content" in each for each in messages):
        raise ConversionError(f"{source} has a list that is no chat. Give each message a role and a content.")
    if not tokenizer.chat_template:
        raise ConversionError(f"{source} holds chats, and the model has no chat template. Give it plain text.")
    chat = [message | {"content": _content(message["content"], source)} for message in messages]
    return encode(tokenizer, _clean(render_chat(tokenizer, chat)))


def _content(content: Any, source: str) -> str:
    parts = content if isinstance(content, list) else [content or ""]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ConversionError(f"{source} has a message whose content is not text. Leave such chats out.")
    return "".join(map(str, texts))
