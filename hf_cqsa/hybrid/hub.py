"""The loader file that lets a saved hybrid open with `trust_remote_code=True`, without importing this package first."""

import os
from pathlib import Path

LOADER_MODULE = "modeling_cqsa_hybrid"
AUTO_CLASSES = {
    "AutoConfig": "CQSAHybridConfig",
    "AutoModel": "CQSAHybridModel",
    "AutoModelForCausalLM": "CQSAHybridForCausalLM",
    "AutoModelForSequenceClassification": "CQSAHybridForSequenceClassification",
}


def auto_map() -> dict[str, str]:
    return {auto_class: f"{LOADER_MODULE}.{name}" for auto_class, name in AUTO_CLASSES.items()}


def write_loader(folder: str | os.PathLike) -> None:
    path = Path(folder, f"{LOADER_MODULE}.py")
    path.parent.mkdir(parents=True, exist_ok=True)
    names = ", ".join(AUTO_CLASSES.values())
    path.write_text(f'"""This model needs the hf-cqsa package."""\n\nfrom hf_cqsa import {names}\n', encoding="utf-8")


class InstalledCode:
    """Keeps a class that came through the loader from counting as remote code, whose source a save would copy."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        pass
