"""Uploads a converted hybrid to the Hub, and loads it from there. Run `hf auth login` first."""

from pathlib import Path

import typer
from huggingface_hub import create_repo, upload_folder
from transformers import AutoModelForCausalLM

import hf_cqsa  # noqa: F401 (registers the hybrid)


def main(folder: Path, repository: str, private: bool = True):
    url = create_repo(repository, private=private)
    # model.push_to_hub works too, but leaves the tokenizer, the licence and the card with its figures behind.
    upload_folder(repo_id=url.repo_id, folder_path=folder)

    model = AutoModelForCausalLM.from_pretrained(url.repo_id)
    print(f"{url} holds a {type(model).__name__} of {model.num_parameters():,} parameters.")


if __name__ == "__main__":
    typer.run(main)
