"""The two halves of `certify`: from logs to rows to label, and from their labels to an export with new thresholds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from calibrant.calibration.aiming import Aim, Messages
from calibrant.calibration.certify import intent_bounds
from calibrant.calibration.spec import Errors, split_errors
from calibrant.calibration.summaries import no_threshold
from calibrant.certificate import Certificate
from calibrant.deploy.export.writer import write_with_thresholds
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError, RunError
from calibrant.monitoring.drawing import Draw, write_round
from calibrant.monitoring.logs import LogFormat, read_logs
from calibrant.monitoring.rounds import Round, labelled, open_rounds
from calibrant.monitoring.sheets import check_new_folder

# What an export does with a message that it does not accept. Labels of acceptable messages can neither set these nor
# vouch for them, so the rules stay and their promises go. Any field that is not named here starts afresh.
_KEPT_RULES = ("reject_below", "rejects_refusals", "checks_scope", "out_of_scope_below", "option_at", "max_options")
# A further round is suggested if it should accept so many times as much.
_WORTH_A_ROUND = 1.1


@dataclass(frozen=True)
class Certification:
    """What `certify` drew from logs, or found from labels."""

    notes: tuple[str, ...]
    # The rows to label or the new export, if either was written.
    folder: Path | None = None
    # From logs: the messages that the round draws, their texts that need a label, and a forecast of the share accepted.
    messages: int | None = None
    texts: int | None = None
    expected_accepted: float | None = None
    # From labels alone.
    certificate: Certificate | None = None


@dataclass(frozen=True)
class Request:
    """What a first round fixes, as `calibrant.certify` takes it."""

    max_error: Errors | None
    confidence: float | None
    group: str | None
    rows: int | None

    def __post_init__(self) -> None:
        if self.rows is not None and self.rows < 1:
            raise InputError(f"--rows is {self.rows}; give the number of messages to draw, such as 500")
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise InputError(f"confidence is {self.confidence}; give a fraction from 0.5 to below 1")

    def asked(self, classes: Sequence[str], default: Certificate | None) -> Certificate:
        """The bounds to certify. What is not stated is the `default` certificate's."""
        overall, by_label = split_errors(self.max_error)
        if overall is None and (default is None or default.max_error is None):
            raise InputError("this export has no error bound to certify again; state one, as in --max-error 0.05")
        default = default or Certificate(False, None, 0.0)
        # Bounds by intent are kept unless some are stated, so that none is dropped by oversight.
        intents = intent_bounds(by_label or {each.label: each.max_error for each in default.intents}, classes, ())
        asked = Certificate(False, None, 0.0, oos_rate=None, max_reject=1.0, on_traffic=True, intents=intents)
        return replace(asked, max_error=overall or default.max_error, confidence=self.confidence or default.confidence)


class Series:
    """An export with the rounds that have been labelled for it."""

    def __init__(self, export: Path, model: str | Path | None, labels: Sequence[Path], request: Request) -> None:
        self._export, self._request, self._notes = export, request, list[str]()
        # Labels alone need no model.
        self._predictor = predictor = Predictor(export, model, load_models=False)
        self._rounds = open_rounds(labels, predictor)
        for first in self._rounds[:1]:
            asked = request.asked(predictor.answerer.classes, first.aim.asked)
            if asked != first.aim.asked or request.group not in (None, first.group):
                raise InputError(
                    f"{first.folder} fixed the bounds, the confidence and the groups before any label was seen; drop "
                    "those flags, or start anew without --labels"
                )
        self._labelled = labelled(self._rounds, labels, predictor, self._notes.append)

    def draw(self, logs: Path, form: LogFormat, folder: Path | None) -> Certification:
        """The next round, which is written to `folder` if there is one."""
        predictor, request, earlier, say = self._predictor, self._request, self._rounds, self._notes.append
        if folder:
            check_new_folder(folder, logs)
        aim = earlier[0].aim if earlier else None
        if aim and request.rows not in (None, size := aim.rows_of_round(len(earlier) + 1)):
            raise InputError(
                f"the first round fixed this one at {size:,} messages, since a size that is chosen after seeing labels "
                "would spoil the guarantee; drop --rows"
            )
        asked = aim.asked if aim else request.asked(predictor.answerer.classes, predictor.manifest.thresholds)
        with read_logs(logs, predictor, form, say) as read:
            draw = Draw(read.each(), predictor, earlier[0].group if earlier else request.group, say)
        aim = aim or draw.aim(asked, request.rows)
        drawn, new = draw.round(aim, earlier, folder or logs)
        forecast = aim.forecast(self._labelled, drawn.drawn)
        self._notes += _about_draw(drawn, forecast)
        say(
            write_round(drawn, new, predictor) if folder else "Nothing was written; add --to-label FOLDER for the rows."
        )
        expected = sum(forecast) if forecast[-1] else 0.0
        return Certification(tuple(self._notes), folder, len(drawn.drawn), len(new), expected)

    def certify(self, folder: Path | None) -> Certification:
        """What the labels certify, which is written as the export `folder` if there is one."""
        aim, predictor = self._rounds[0].aim, self._predictor
        found = _with_rules(aim.certificate(self._labelled), aim.planning, predictor)
        if not found.certified:
            found = replace(found, advice=_advice(found, self._labelled))
            if folder:
                raise RunError(" ".join([*self._notes, no_threshold(found), "Nothing was written."]))
        self._notes += _about_next_round(aim, self._labelled, found)
        if folder:
            write_with_thresholds(self._export, predictor.manifest, found, self._rounds[-1].topics, folder)
        return Certification(tuple(self._notes), folder, certificate=found)


def _with_rules(found: Certificate, planning: Messages, predictor: Predictor) -> Certificate:
    """Adds the export's rules for what is not accepted, and the share of the logs that is."""
    old = predictor.manifest.thresholds
    found = replace(found, **{name: getattr(old, name) for name in _KEPT_RULES if old})
    return replace(
        found,
        reject_below=min(found.reject_below, found.accept_at or 1.0),
        checks_reading=predictor.parts.checks_reading,
        n_unreadable=int(planning.unreadable.sum()),
        test_accepted=float((found.decide(planning.evidence) == "accept").mean()) if found.certified else None,
    )


def _advice(found: Certificate, rounds: Sequence[Messages]) -> str:
    drawn = Messages.joined(rounds)
    wrong = f"{drawn.wrong.sum():,.0f} of the {len(drawn):,} messages that were drawn count as wrong"
    if found.labels_needed:
        more = f"further rounds of {found.labels_needed:,} messages should do"
        return f"{wrong}, and {more}; add the logs and --to-label NEW_FOLDER to this command"
    return f"{wrong}, so more rounds are unlikely to help; check the labels, retrain, or start anew with a larger error"


def _about_draw(drawn: Round, forecast: Sequence[float]) -> Iterator[str]:
    """What a round costs, and what it should give. `forecast` has each stratum's share of the traffic."""
    asked, number = drawn.aim.asked, len(drawn.earlier) + 1
    yield f"Round {number} has {len(drawn.texts):,} texts to label, for {len(drawn.drawn):,} acceptable messages."
    judge = "the labels so far" if drawn.earlier else "the export's own confidences"
    if not forecast[-1]:
        yield f"By {judge}, that is unlikely to certify {asked.max_error or 0:.1%} errors."
        return
    yield f"By {judge}, that should certify about {sum(forecast):.0%} of traffic at {asked.max_error or 0:.1%} errors."
    for intent in (intent for intent, share in zip(asked.intents, forecast, strict=False) if not share):
        yield f"It is unlikely to certify {intent.max_error:.1%} for {intent.label}, which would then be clarified."


def _about_next_round(aim: Aim, rounds: Sequence[Messages], found: Certificate) -> Iterator[str]:
    if found.test_accepted and (share := sum(aim.forecast(rounds))) > _WORTH_A_ROUND * found.test_accepted:
        rows = aim.rows_of_round(len(rounds) + 1)
        yield f"A further round of {rows:,} messages should raise the share accepted to about {share:.0%}."
