"""Planning, last part: each model that has work to do is loaded once, so that it fails here and not in the run."""

from collections.abc import Iterator
from functools import cache

from calibrant.flows.planning.cells import Subject
from calibrant.models.checkpoints.source import ModelSource, unnamed
from calibrant.models.formats import FORMATS, READY, SETFIT
from calibrant.storage.artifacts import Artifacts
from calibrant.tasks.tabulate import Table


def model_warnings(subject: Subject, device: str, artifacts: Artifacts | None) -> Iterator[str]:
    """Raises InputError for a model that cannot run. One whose outputs are in `artifacts` has passed before."""
    if (encoder := subject.reference) and not (artifacts and encoder.flagged(artifacts, subject.data.calibration)):
        yield from (f"its reference encoder: {warning}" for warning in _try(encoder.model, encoder.max_length, None))
    if isinstance(checkpoint := subject.checkpoint, Table):
        return
    head = checkpoint.model.head
    if head and head.other_labels and head.labels != unnamed(len(head.labels)) and not subject.finetune:
        yield (
            f"its id2label ({', '.join(head.labels[:4])}) and label2id ({', '.join(head.other_labels[:4])}) "
            "disagree, and id2label is used unless you give labels: [...]"
        )
    if device == "cpu" and checkpoint.precision != "float32":
        from calibrant.models.devices import lacks_native

        if lacks_native(checkpoint.precision):
            yield f"this CPU only emulates {checkpoint.precision}, which is slower than float32; remove precision"
    if artifacts is None or not checkpoint.flagged(artifacts, subject.data.calibration):
        yield from _try(checkpoint.model, checkpoint.max_length, subject.classes.names if subject.finetune else None)


@cache
def _try(model: ModelSource, max_length: int, labels: tuple[str, ...] | None) -> list[str]:
    from calibrant.models.trial import try_classifier, try_encoder

    folder = FORMATS[model.kind].fetch(model.location)
    if model.kind == READY.name:
        return try_classifier(folder, max_length, labels)
    return try_encoder(folder, max_length, model.kind == SETFIT.name)
