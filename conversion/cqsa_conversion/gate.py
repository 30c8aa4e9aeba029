"""Configs that older releases of Transformers refuse, since they would normalise several Mamba groups as one."""

from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME

from cqsa_conversion.saving import write_json

FIRST_WITH_GROUPED_NORM = "5.23.0"
REFUSAL = f"several Mamba groups need transformers>={FIRST_WITH_GROUPED_NORM}"
REAL_CONFIG = f"config.{FIRST_WITH_GROUPED_NORM}.json"


def shut_out_older_releases(folder: Path, fields: dict[str, Any]) -> None:
    """Transformers reads the latest of the `configuration_files` that is no later than itself."""
    # The Auto classes stumble over the first field and the model's own class over the second. Both errors quote it.
    versions = {"config.0.0.0.json": fields | {"model_type": REFUSAL, "hidden_size": REFUSAL}, REAL_CONFIG: fields}
    for name, version in versions.items():
        write_json(folder / name, version)
    write_json(folder / CONFIG_NAME, fields | {"configuration_files": list(versions)})


def options_past_the_gate(fields: object) -> dict[str, Any]:
    """How to read the real config, if `fields` are the refusal. An import normalises each group on any release."""
    refused = isinstance(fields, dict) and fields.get("model_type") == REFUSAL
    return {"_configuration_file": REAL_CONFIG} if refused else {}
