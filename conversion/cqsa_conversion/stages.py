"""The stages that take a teacher to the tensors of its hybrid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cqsa_conversion.calibration import FLOOR, TRAINING_FLOOR, calibrate
from cqsa_conversion.choice import choose_layers, swap_layers
from cqsa_conversion.devices import working_bytes
from cqsa_conversion.probe import Probe, probe_bytes
from cqsa_conversion.progress import bar, say
from cqsa_conversion.recipe import DEFAULT_WINDOW, Recipe
from cqsa_conversion.teacher import Fitted, Teacher, empty_hybrid
from cqsa_conversion.text.curriculum import PASSES, Curriculum, Sizes
from cqsa_conversion.text.rows import Rows
from cqsa_conversion.text.sample import calibration_row
from cqsa_conversion.text.writing import Writer
from cqsa_conversion.training import rates
from cqsa_conversion.training.loop import CHECKPOINT_BYTES, train
from cqsa_conversion.training.losses import Alignment, Distillation, Objective
from cqsa_conversion.weights import hybrid_config
from cqsa_conversion.workspace import Workspace

ALIGNMENT_SHARE = 0.2
# Below 1, text keeps to its subject, as real text does. Well below, it is too narrow for pure Mamba-2 layers.
TEMPERATURE = 0.9
# After alignment, layers are compared on one step's tokens, in rows this long, with this share of the score for recall.
CHOICE_ROW_TOKENS, CHOICE_RECALL_SHARE = 4096, 0.5


class Stages:
    def __init__(self, teacher: Teacher, recipe: Recipe, work: Workspace) -> None:
        self.teacher, self.recipe, self.work = teacher, recipe, work
        self.longest = teacher.model.config.max_position_embeddings
        self.sizes = Sizes.of(recipe.tokens, self.longest)
        small = teacher.stored.num_parameters() <= rates.LARGEST_FULLY_TRAINED
        self.distillation_rates = rates.DISTILLATION if small else rates.DISTILLATION._replace(rest=0.0)

    def disk_bytes(self) -> int:
        """The most that the workspace holds: the stages' results, and two checkpoints or else the saved model."""
        config = hybrid_config(self.teacher.stored.config, self.recipe.attention_layers or (), self.recipe.window)
        sizes = {name: weight.numel() for name, weight in empty_hybrid(config).named_parameters()}
        trained = sum(size for name, size in sizes.items() if self.distillation_rates.of(name, config))
        trained *= self.recipe.tokens > 0
        mixers = sum(size for name, size in sizes.items() if ".mamba." in name)
        results = 4 * (mixers + 2 * trained + self.recipe.tokens)
        return results + max(2 * CHECKPOINT_BYTES * trained, sum(sizes.values()) * self.teacher.stored.dtype.itemsize)

    def run(self, data: Tensor) -> tuple[list[int], Fitted]:
        """The layers that keep attention, and the fitted tensors. `data` holds the user's tokens, if any."""
        recipe, work = self.recipe, self.work
        if recipe.attention_count(len(self.teacher.layers)) == len(self.teacher.layers):
            return list(self.teacher.layers), {}
        # Until the choice, every other layer has a replacement: it is judged as it will be used.
        kept, curriculum = list(recipe.attention_layers or ()), None
        fitted = work.result("calibration", lambda: self.calibrated(kept))
        steps = range(recipe.tokens // self.sizes.step)
        aligning = math.ceil(ALIGNMENT_SHARE * len(steps))
        if steps:
            curriculum = self.curriculum(data)
            fitted = self.trained(Alignment, rates.ALIGNMENT, kept, fitted, curriculum, steps[:aligning])
        if recipe.attention_layers is None:
            kept = work.result("choice", lambda: self.chosen(fitted, curriculum))
            fitted = {name: tensor for name, tensor in fitted.items() if int(name.split(".")[2]) not in kept}
        if curriculum is not None:
            fitted = self.trained(Distillation, self.distillation_rates, kept, fitted, curriculum, steps[aligning:])
        return kept, fitted

    @torch.no_grad()
    def calibrated(self, kept: Sequence[int]) -> Fitted:
        rows = calibration_row(self.teacher.tokenizer, self.longest)
        # A mixer that will not be trained must not make up for a shorter window than it gets.
        window = self._window_within(rows) if self.recipe.tokens else self.recipe.window
        student = self.teacher.student(kept, window, {})
        probe = Probe(self.teacher.model, student, rows)
        for layer in bar("Calibrating mixers", "layer", iterable=sorted(set(probe.layers) - set(kept))):
            calibrate(probe, layer, TRAINING_FLOOR if self.recipe.tokens else FLOOR)
        return {name: tensor for name, tensor in student.state_dict().items() if ".mamba." in name}

    def curriculum(self, data: Tensor) -> Curriculum:
        """The teacher writes whatever the user's data leaves missing."""
        length, teacher = self.sizes.short_row, self.teacher
        # The last row is filled up from the start.
        text = [data[torch.arange(math.ceil(len(data) / length) * length) % max(len(data), 1)].view(-1, length)]
        missing = math.ceil(self.recipe.tokens / PASSES / length) - len(text[0])
        if missing > 0:
            if len(data):
                say(f"The data has {len(data):,} tokens, so the teacher writes {missing * length:,} more.")
            writer = Writer(teacher.model, teacher.tokenizer, length, TEMPERATURE)
            text += self.work.results(writer.jobs(missing, self.recipe.seed))
        return Curriculum(torch.cat(text), self.sizes, teacher.tokenizer, self.recipe.seed)

    @torch.no_grad()
    def chosen(self, fitted: Fitted, curriculum: Curriculum | None) -> list[int]:
        teacher = self.teacher
        if curriculum is None:
            rows = calibration_row(teacher.tokenizer, self.longest)
        else:
            length = min(CHOICE_ROW_TOKENS, self.sizes.long_row)
            own = sum(tensor.numel() for tensor in fitted.values()) * teacher.dtype.itemsize
            room = working_bytes(teacher.device, teacher.model.get_memory_footprint() + own)
            fitting = room // probe_bytes(teacher.model, length)
            rows = curriculum.rows(-1, min(max(fitting, 1), self.sizes.step // length), length, 1, CHOICE_RECALL_SHARE)
        probe = Probe(teacher.model, teacher.student([], self._window_within(rows), fitted), rows)
        kept = choose_layers(probe, self.recipe.attention_count(len(teacher.layers)))
        return kept if curriculum is None else swap_layers(probe, kept)

    def _window_within(self, rows: Rows) -> int:
        """A window that covers the rows would miss nothing, and all layers would look alike."""
        return min(self.recipe.window, max(rows.ids.shape[1] // 4, DEFAULT_WINDOW))

    def trained(
        self,
        objective: type[Objective],
        speeds: rates.Rates,
        kept: Sequence[int],
        fitted: Fitted,
        curriculum: Curriculum,
        steps: range,
    ) -> Fitted:
        teacher, window = self.teacher, self.recipe.window
        config = hybrid_config(teacher.stored.config, kept, window)

        def run(checkpoint: str) -> Fitted:
            student = teacher.student(kept, window, fitted, lambda name: speeds.of(name, config) > 0)
            return train(objective(student, teacher.model), speeds, curriculum, steps, self.work, checkpoint)

        return fitted | self.work.joint_result(objective.__name__.lower(), run)
