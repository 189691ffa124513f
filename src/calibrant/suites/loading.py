"""A suite from a YAML file, from its built-in name, or from options that describe one dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.constructor import SafeConstructor

from calibrant.calibration.spec import Errors, split_errors
from calibrant.errors import InputError, one_line, unknown_name
from calibrant.files.yaml_text import parse_yaml
from calibrant.models.formats import DEFAULT_ENCODER
from calibrant.plugins.own_files import forget_modules
from calibrant.suites.schema import Suite

_BUILT_IN = Path(__file__).parent
_MOST_BYTES = 2**20


def suite_from_options(
    suite: str | Path | None = None,
    *,
    name: str | None = None,
    data: str | Path | None = None,
    train: str | Path | Sequence[str | Path] | None = None,
    traffic: str | Path | None = None,
    model: str | Path | None = None,
    intents: str | Path | None = None,
    endpoint: str | None = None,
    head: bool = False,
    prefix: str | None = None,
    trust_pickle: bool = False,
    predictions: str | Path | None = None,
    predicted: str | None = None,
    score: str | None = None,
    combine: bool = False,
    ask: float | Sequence[float] | None = None,
    text: str | Sequence[str] | None = None,
    label: str | None = None,
    out_of_scope: str | Sequence[str] | None = None,
    encoding: str | None = None,
    where: str | None = None,
    group: str | None = None,
    slice: str | Sequence[str] | None = None,
    oos_rate: float | None = None,
    max_error: Errors | None = None,
    vouch: bool = False,
    reference_encoder: str | Path | None = None,
) -> Suite:
    """Loads `suite`, or makes one from the options, which are the flags of `calibrant run`.

    Without a `name`, that one is named after the table of predictions, or else of traffic, or else of data.
    Raises InputError for options that do not go together.
    """
    train = [str(each) for each in ([train] if isinstance(train, str | Path) else train or ()) if each]
    tables = _given(data=data, train=train, traffic=traffic)
    outside = [""] if out_of_scope == "" else out_of_scope
    reading = _given(text=text, label=label, out_of_scope=outside, encoding=encoding, where=where, group=group)
    reading |= _given(slice=slice)
    answers = _given(predictions=predictions, predicted=predicted, score=score)
    usage = _given(head=head or None, prefix=prefix, trust_pickle=trust_pickle or None)
    overall, by_intent = split_errors(max_error)
    risk = _given(oos_rate=oos_rate, max_error=overall, max_error_by_intent=by_intent or None)
    risk |= _given(vouch=vouch or None, reference_encoder=reference_encoder)
    if suite:
        if stray := [
            *tables,
            *_given(model=model, intents=intents, endpoint=endpoint),
            *usage,
            *reading,
            *answers,
            *_given(combine=combine or None, ask=ask),
            *risk,
        ]:
            raise InputError(f"{_flag(stray[0])} is for running without a suite; put it in the suite file")
        return load_suite(str(suite), name)
    if data and train:
        raise InputError("--data and --train both give the training rows; keep one")
    if answers and not predictions:
        raise InputError(f"{_flag(next(iter(answers)))} names a column of --predictions; give that table too")
    if _given(ask=ask) and not combine:
        raise InputError("--ask says how many messages a combination asks about; add --combine")
    if combine and not ((predictions and (data or train)) or intents):
        raise InputError("--combine needs --predictions and --train, or --intents; for other members, write a suite")
    if endpoint and not (intents and model):
        raise InputError("--endpoint needs --intents, and --model with the name that the server knows its model by")
    if intents and (stray := [key for key in usage if endpoint or key != "prefix"]):
        raise InputError(f"{_flag(stray[0])} does not go with {'--endpoint' if endpoint else '--intents'}; drop it")
    if intents and not (traffic or data or train or predictions):
        raise InputError("--intents needs labelled messages to measure on; give them with --traffic")
    model = model or (DEFAULT_ENCODER if intents else None)
    if usage and not model:
        raise InputError(f"{_flag(next(iter(usage)))} says how to use --model; give that too")
    if not (model or predictions) or (model and not (data or train or intents)):
        raise InputError(
            "name a suite, as in `calibrant run demo`, or give both --data and --model, "
            "or --train, --traffic and --model, or --intents and --traffic, or --predictions"
        )
    table = Path(predictions or traffic or data or train[0]).expanduser().absolute()
    # A model beside a table of predictions is judged on the same messages.
    sample = traffic or (model and predictions)
    dataset = _given(name=name or table.stem, file=data, train=train, traffic=sample) | reading
    network = _given(id=model, finetune="head" if head else None, prefix=prefix, trust_pickle=trust_pickle or None)
    network |= _given(intents=intents, endpoint=endpoint)
    models = [entry for entry in (answers, network) if entry]
    if combine:
        names = [Path(str(predictions)).expanduser().resolve().stem] if predictions else []
        names += [Path(str(model)).name] if model else []
        models = [entry | {"name": member} for entry, member in zip(models, names, strict=True)]
        shares = list(ask) if isinstance(ask, Sequence) else [ask]
        costly = {names[-1 if endpoint else 0]: shares if shares[1:] else shares[0]} if _given(ask=ask) else None
        models.append(_given(combine=names, ask=costly))
    # Each noisy copy would cost an endpoint as many requests again.
    noise = {} if predictions or endpoint else {"noise": {"keyboard": [1, 3]}}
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


class _Decimal(float):
    """A number that, where text is wanted, is the text that it was written as."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _KeepsSpelling(SafeConstructor):
    """`01`, `1.10` and `2026-01-05` may be labels or names. Where a number is wanted, the schema converts it."""

    def construct_whole_number(self, node: Any) -> Any:
        number = self.construct_yaml_int(node)
        return number if str(number) == node.value else node.value

    def construct_decimal(self, node: Any) -> _Decimal:
        number = _Decimal(self.construct_yaml_float(node))
        number.spelling = node.value
        return number


_KeepsSpelling.add_constructor("tag:yaml.org,2002:int", _KeepsSpelling.construct_whole_number)
_KeepsSpelling.add_constructor("tag:yaml.org,2002:float", _KeepsSpelling.construct_decimal)
_KeepsSpelling.add_constructor("tag:yaml.org,2002:timestamp", _KeepsSpelling.construct_scalar)


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_suite(name: str, rename: str | None = None) -> Suite:
    path = Path(name).expanduser()
    if not path.is_file():
        if name in built_in_suites():
            path = _BUILT_IN / f"{name}.yaml"
        elif path.suffix or path.parent.name:
            raise InputError(f"there is no suite file {path}; correct the path, or name a built-in suite")
        else:
            raise unknown_name("suite", name, built_in_suites())
    content = _read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a suite; it needs at least `datasets: [...]` and `models: [...]`")
    content |= {"name": rename} if rename else {}
    suite = parse_suite({"name": path.stem, **content}, path.resolve().parent, str(path))
    return suite.coming_from(path, states_name="name" in content or path.parent == _BUILT_IN)


def parse_suite(content: dict[str, Any], folder: Path, origin: str) -> Suite:
    """Relative paths start from `folder`. Messages begin with `origin`."""
    forget_modules()
    try:
        return Suite.model_validate(content, context=folder)
    except ValidationError as error:
        raise InputError(f"{origin}: {_explain(error.errors()[0])}") from None


def _read_yaml(path: Path) -> Any:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a suite; if it holds data, pass it with --data")
    try:
        # Bytes, so that a BOM sets the encoding.
        return parse_yaml(path.read_bytes(), path, _KeepsSpelling)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check its permissions") from error


def _explain(detail: Any) -> str:
    steps = [step for step in detail["loc"] if isinstance(step, int) or step.isidentifier()]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    if detail["type"] == "missing":
        return f"{place} is missing; add it"
    if detail["type"] == "value_error":
        return f"{place}: {detail['ctx']['error']}" if place else str(detail["ctx"]["error"])
    if isinstance(detail["input"], list) and len(steps) == 1 and detail["type"] in ("int_type", "float_type"):
        return f"{place} takes one number, and cannot be swept; write a suite for each value"
    wanted = detail["msg"].replace("Input should", "it should").partition(" or instance of")[0]
    return f"{place} is {one_line(Exception(repr(detail['input'])), 60)}; {wanted[0].lower()}{wanted[1:]}"
