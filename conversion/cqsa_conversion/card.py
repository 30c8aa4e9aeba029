"""The model card, and the source's licence."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import ModelCardData, snapshot_download
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.utils import filter_repo_objects
from transformers.utils import CONFIG_NAME, cached_file
from yaml import YAMLError, safe_load

from cqsa_conversion.evaluation.report import HEAT_MAP_FILE, Evaluation, as_text, table
from cqsa_conversion.recipe import Recipe
from cqsa_conversion.text.files import display_name

CARD_FILE = "README.md"
LICENCE_FILES = ["LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "Notice*", "USE_POLICY*"]
INHERITED = ("license", "license_name", "license_link", "language")
USAGE = """```python
import hf_cqsa  # registers the architecture
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(name_or_folder)
```"""


class Origin(NamedTuple):
    """What the source says of itself."""

    name: str
    on_hub: bool
    metadata: dict[str, Any]
    licence_files: list[Path]

    @classmethod
    def of(cls, source: str) -> "Origin":
        folder, on_hub, metadata = Path(source), not Path(source).is_dir(), None
        if on_hub:
            # Offline, the cache may hold the model without its card.
            with contextlib.suppress(OSError):
                snapshot_download(source, allow_patterns=[CARD_FILE, *LICENCE_FILES])
            folder = Path(cached_file(source, CONFIG_NAME)).parent
        # A card that is missing or unreadable states no licence, and ours says so.
        with contextlib.suppress(OSError, UnicodeError, YAMLError):
            block = REGEX_YAML_BLOCK.search((folder / CARD_FILE).read_text(encoding="utf-8-sig"))
            metadata = block and safe_load(block[2])
        stated = {key: metadata[key] for key in INHERITED if key in metadata} if isinstance(metadata, dict) else {}
        files = filter_repo_objects(sorted(folder.iterdir()), allow_patterns=LICENCE_FILES, key=lambda path: path.name)
        return cls(display_name(source), on_hub, stated, list(filter(Path.is_file, files)))

    def copy_licence(self, folder: Path) -> None:
        for path in self.licence_files:
            shutil.copyfile(path, folder / path.name)

    def write_card(self, folder: Path, body: str) -> None:
        """With the source's licence, and its files."""
        self.copy_licence(folder)
        header = ModelCardData(
            base_model=self.name if self.on_hub else None,
            library_name="transformers",
            pipeline_tag="text-generation",
            tags=["hf-cqsa", "mamba2", "hybrid"],
            **self.metadata,
        )
        licence = self.metadata.get("license_name") or self.metadata.get("license")
        terms = (
            f"The base model's licence applies: {as_text(str(licence))}."
            if licence
            else "No licence was found for the base model. Check its terms before you share this model."
        )
        sections = [
            f"---\n{header.to_yaml()}\n---",
            f"# A hybrid of {as_text(self.name)}",
            USAGE,
            body,
            "## Licence",
            terms,
        ]
        (folder / CARD_FILE).write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def describe(recipe: Recipe, kept: list[int], layers: int, data: Sequence[str | Path], evaluation: Evaluation) -> str:
    text = "".join(f"{as_text(display_name(source))}; " for source in data)
    text += "the teacher's own text where that ran short" if data else "The teacher's own"
    how = "chosen by measurement" if recipe.attention_layers is None else "as asked"
    rows = [
        ["Attention layers", f"{len(kept)} of {layers}, {how}: {kept}"],
        ["Other layers", "Mamba-2" + (f" and a local window of {recipe.window} tokens" if recipe.window else "")],
        ["Training", f"{recipe.tokens:,} tokens, seed {recipe.seed}" if recipe.tokens else "None"],
        *[["Text", f"{text}, with made-up retrieval drills"]] * bool(recipe.tokens),
    ]
    heat_map = [f"![Recall by length and depth]({HEAT_MAP_FILE})"] * bool(evaluation.model.recall)
    recipe_table = table(["`hf-cqsa convert`", ""], rows)
    return "\n\n".join(["## Recipe", recipe_table, "## Evaluation", evaluation.markdown(), *heat_map])
