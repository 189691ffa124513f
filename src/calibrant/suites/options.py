"""The suite that `run` and `plan` are given: a file, a built-in name, or options that describe one dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.suites.loading import load_suite, parse_suite
from calibrant.suites.schema import Suite


def suite_from_options(
    suite: str | Path | None = None,
    *,
    name: str | None = None,
    data: str | Path | None = None,
    train: str | Path | None = None,
    traffic: str | Path | None = None,
    model: str | Path | None = None,
    head: bool = False,
    prefix: str | None = None,
    trust_pickle: bool = False,
    predictions: str | Path | None = None,
    predicted: str | None = None,
    score: str | None = None,
    text: str | Sequence[str] | None = None,
    label: str | None = None,
    out_of_scope: str | Sequence[str] | None = None,
    encoding: str | None = None,
    oos_rate: float | None = None,
    max_error: float | None = None,
    vouch: bool = False,
    reference_encoder: str | Path | None = None,
) -> Suite:
    """Loads `suite`, or makes one from the options, which are the flags of `calibrant run`.

    Without a `name`, that one is named after the table of predictions, or else of traffic, or else of data.
    Raises InputError for options that do not go together.
    """
    tables = _given(data=data, train=train, traffic=traffic)
    reading = _given(
        text=text, label=label, out_of_scope=[""] if out_of_scope == "" else out_of_scope, encoding=encoding
    )
    answers = _given(predictions=predictions, predicted=predicted, score=score)
    usage = _given(head=head or None, prefix=prefix, trust_pickle=trust_pickle or None)
    risk = _given(oos_rate=oos_rate, max_error=max_error, vouch=vouch or None, reference_encoder=reference_encoder)
    if suite:
        if stray := [*tables, *_given(model=model), *usage, *reading, *answers, *risk]:
            raise InputError(f"{_flag(stray[0])} is for running without a suite; put it in the suite file")
        return load_suite(str(suite), name)
    if data and train:
        raise InputError("--data and --train both give the training rows; keep one")
    if answers and not predictions:
        raise InputError(f"{_flag(next(iter(answers)))} names a column of --predictions; give that table too")
    if usage and not model:
        raise InputError(f"{_flag(next(iter(usage)))} says how to use --model; give that too")
    if not (model or predictions) or (model and not (data or train)):
        raise InputError(
            "name a suite, as in `calibrant run demo`, or give both --data and --model, "
            "or --train, --traffic and --model, or --predictions"
        )
    table = Path(predictions or traffic or data or train or "").expanduser().absolute()
    # A model beside a table of predictions is judged on the same messages.
    dataset = (
        _given(name=name or table.stem, file=data, train=train, traffic=traffic or (model and predictions)) | reading
    )
    network = _given(id=model, finetune="head" if head else None, prefix=prefix, trust_pickle=trust_pickle or None)
    models = [entry for entry in (answers, network) if entry]
    noise = {} if predictions else {"noise": {"keyboard": [1, 3]}}
    content = {"name": dataset["name"], "datasets": [dataset], "models": models} | noise | risk
    return parse_suite(content, Path.cwd(), "the command line").coming_from(table, states_name=bool(name))


def _given(**options: Any) -> dict[str, Any]:
    """Those that are set, as a suite file would hold them."""
    return {
        key: str(value) if isinstance(value, Path) else list(value) if isinstance(value, tuple) else value
        for key, value in options.items()
        if value not in (None, "", [], ())
    }


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"
