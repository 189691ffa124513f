"""The result tables: folders of immutable Parquet files. People query the views over them.

A later format may add columns, but never renames or retypes one.
"""

import hashlib
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.storage.files import write_whole
from calibrant.storage.store import Store

# Each kind of column, in Arrow and in SQL.
_TEXT, _INT, _REAL = (pa.string(), "VARCHAR"), (pa.int64(), "BIGINT"), (pa.float64(), "DOUBLE")
_INTENT = {"label": _TEXT, "column": _INT, "max_error": _REAL, "accept_at": _REAL}
_INTENT |= dict.fromkeys(("labels_needed", "n_accepted", "n_wrong"), _INT)
_TYPES = {
    "text": _TEXT,
    "int": _INT,
    "real": _REAL,
    "bool": (pa.bool_(), "BOOLEAN"),
    "time": (pa.timestamp("us"), "TIMESTAMP"),
    "texts": (pa.list_(pa.string()), "VARCHAR[]"),
    "ints": (pa.list_(pa.int32()), "INTEGER[]"),
    "reals": (pa.list_(pa.float32()), "FLOAT[]"),
    "intents": (
        pa.list_(pa.struct((name, kind) for name, (kind, _) in _INTENT.items())),
        f"""STRUCT({", ".join(f'"{name}" {kind}' for name, (_, kind) in _INTENT.items())})[]""",
    ),
}


def _schema(columns: str) -> pa.Schema:
    """From `name` or `name:type` words."""
    words = (word.partition(":") for word in columns.split())
    return pa.schema((name, _TYPES[kind or "text"][0]) for name, _, kind in words)


def _with_intervals(*names: str) -> str:
    return " ".join(f"{name}{end}:real" for name in names for end in ("", "_low", "_high"))


# The figures of a monitored window: from its logs, and from those of its rows that came back with labels.
ESTIMATED = ("oos_rate", "accuracy", "accepted", "accepted_error")
MEASURED = ("oos_rate", "accuracy", "accepted_error")
_CERTIFICATE = (
    "certified:bool accept_at:real reject_below:real advice max_error:real oos_rate:real "
    "confidence:real max_reject:real test_error:real test_accepted:real test_clarified:real test_rejected:real "
    "test_rejected_in_scope:real held_on_test:bool observed_oos_rate:real observed_error:real labels_needed:int "
    "reject_bound:real on_traffic:bool checks_scope:bool option_at:real options_rate:real "
    "out_of_scope_below:real rejects_refusals:bool checks_reading:bool vouched:bool n_certifying:int n_accepted:int "
    "n_wrong:int n_unreadable:int intents:intents n_groups:int picked:bool max_options:int aimed_from:real rounds:int"
)

# Each run adds files to these. Rows that are equal in every column count once.
RUN_TABLES = {
    "runs": _schema(
        "run_id suite status started_at:time recorded_at:time code_version libraries device prefect_flow_run settings "
        "origin"
    ),
    "cells": _schema(
        "run_id cell dataset model training seed:int method distance ood_source ood_size:int ablation:bool "
        "settings parameters validation_brier:real chosen:bool clearly_behind:bool split_seed:int swept "
        "training_family method_family distance_family validation_auroc:real validation_error:real"
    ),
    "figures": _schema(
        "run_id cell eval_set noise noise_level:int n:int metric value:real low:real high:real floor:real "
        "higher_is_better:bool metric_code"
    ),
    "checkpoints": _schema(
        "run_id dataset model training seed:int checkpoint model_id model_fingerprint classes settings device "
        "train_seconds:real validation_accuracy:real validation_confidence:real validation_loss:real split_seed:int"
    ),
    "row_sets": _schema(
        "run_id dataset model training seed:int row_set fingerprint outputs n:int noise noise_level:int "
        "texts_changed:real word_edit_rate:real character_edit_rate:real reference_outputs split_seed:int "
        "input_tokens:int output_tokens:int request_seconds:real slices"
    ),
    "slice_figures": _schema(
        "run_id dataset model training seed:int split_seed:int cell slice_by slice_number:int slice n:int "
        f"{_with_intervals('accuracy', 'ece', 'traffic_ece')} ece_floor:real traffic_ece_floor:real max_error:real "
        f"n_decided:int n_accepted:int n_wrong:int {_with_intervals('accepted', 'accepted_error')} p_value:real "
        "past_bound:bool"
    ),
    "records": _schema("run_id suite dataset model training seed:int record split_seed:int"),
    "steps": _schema(
        "run_id step stage role status worker device seconds:real requests:int input_tokens:int output_tokens:int"
    ),
    "monitor_windows": _schema(
        f"window n:int status reason {_with_intervals(*ESTIMATED)} max_error:real labelled:int "
        f"{_with_intervals(*(f'measured_{name}' for name in MEASURED))} starts_at:time every timezone export export_id "
        "logs key run_id recorded_at:time source unreadable:int pooled_labelled:int "
        f"{_with_intervals('pooled_accepted_error')} served:bool"
    ),
    "monitor_labels": _schema(
        "export_id source row_key sent_at:time is_accepted:bool is_right:bool is_out_of_scope:bool run_id "
        "recorded_at:time"
    ),
    "monitor_groups": _schema(
        f"run_id key rank:int topic share:real {_with_intervals('growth')} nearest_intent examples:texts"
    ),
    "classifiers": _schema(
        "run_id dataset classifier model training seed:int split_seed:int series which to_ship:bool verdict standing "
        "accepted:reals error:reals key"
    ),
    "side_by_side": _schema(f"run_id dataset classifier model training method ship:bool {_CERTIFICATE}"),
    "artifacts": _schema("run_id kind key"),
    "baselines": _schema("run_id accepted_at:time"),
    "baseline_checks": _schema("run_id baseline_run_id dataset model training outcome detail"),
    "rank_tests": _schema("run_id signed_ranks:ints p_value:real"),
    "problems": _schema("run_id kind subject message"),
}

# These have a file for each cell or set of texts, which every run that has it shares.
SHARED_TABLES = {
    "predictions": _schema(
        "cell eval_set row:int label predicted correct:bool confidence:real traffic_confidence:real score:real "
        "distance:real nearest:ints unreadable:bool"
    ),
    "bins": _schema("cell eval_set bin_low:real bin_high:real n:int share:real confidence:real accuracy:real"),
    "curves": _schema("cell phi:real ece:real prauc:real on_front:bool chosen:bool"),
    "draws": _schema("cell eval_set metric draws:reals"),
    "certificates": _schema(f"cell {_CERTIFICATE} is_stated:bool"),
    "shipped": _schema("cell eval_set row:int confidence:real accepted:bool"),
    "decisions": _schema("cell accept_at:real decision n_right:int n_wrong:int n_out_of_scope:int"),
    "intent_verdicts": _schema(
        "cell intent verdict max_error:real has_own_bound:bool n_answered:int n_accepted:int n_wrong:int "
        "n_out_of_scope:int error:real confused_with n_confused:int n_labelled:int taken_for n_taken_for:int "
        "labels_needed:int"
    ),
    "texts": _schema("fingerprint row:int text text_pair label:int"),
    "row_slices": _schema("slices row:int slice_by slice_number:int slice"),
}

TABLES = RUN_TABLES | SHARED_TABLES
# Those of the views in which each swept setting is a column too. A setting of such a name gets a prefix.
RESULT_COLUMNS = frozenset(
    {*RUN_TABLES["cells"].names, *RUN_TABLES["figures"].names}
    | {"suite", "started_at", "series", "best_setting", "choice_loss", "seeds", "seeds_planned", "mean", "spread"}
)
# Each file carries its own checksum between these marks, so a copy or a backup can never part the two.
_OPENING, _CLOSING = b"<!--calibrant-sha256:", b":end-of-checksum-->"
_CHECKSUM_LENGTH = len(_OPENING) + 64 + len(_CLOSING)


def sql_types(schema: pa.Schema) -> dict[str, str]:
    """DuckDB's name for each column's type."""
    names = dict(_TYPES.values())
    return {column.name: names[column.type] for column in schema}


def write_table(path: Path, table: pa.Table) -> None:
    """As Parquet with a checksum."""
    content = pa.BufferOutputStream()
    pq.write_table(table, content, compression="zstd")
    write_whole(path, with_checksum(content.getvalue().to_pybytes()))


def with_checksum(parquet: bytes) -> bytes:
    """The checksum goes just before the footer, where nothing in the file points."""
    at = _start_of_footer(parquet)
    return parquet[:at] + _OPENING + hashlib.sha256(parquet).hexdigest().encode() + _CLOSING + parquet[at:]


def matches_checksum(content: bytes) -> bool | None:
    """None for a file that has none, such as one that was cut short."""
    end = _start_of_footer(content)
    start = max(end - _CHECKSUM_LENGTH, 0)
    if not (content.startswith(_OPENING, start) or content.endswith(_CLOSING, 0, end)):
        return None
    return content == with_checksum(content[:start] + content[end:])


def _start_of_footer(parquet: bytes) -> int:
    return max(len(parquet) - 8 - int.from_bytes(parquet[-8:-4], "little"), 0)


def create_tables(store: Store) -> None:
    """A file without rows in each folder, so that every view works on an empty store."""
    for name, schema in TABLES.items():
        path = store.results / name / f"schema-{len(schema)}.parquet"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_table(path, schema.empty_table())


def append(store: Store, table: str, run_id: str, rows: Sequence[dict[str, Any]]) -> None:
    """Adds a run's rows to a table, as one file."""
    if rows:
        content = pa.Table.from_pylist([{"run_id": run_id, **row} for row in rows], RUN_TABLES[table])
        write_table(store.results / table / f"{run_id}-{uuid.uuid4().hex[:8]}.parquet", content)


def shared_path(store: Store, table: str, key: str) -> Path:
    """The file of one cell, or one set of texts."""
    return store.results / table / f"{key}.parquet"


def write_for_cell(store: Store, table: str, cell: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """A cell's file of a shared table."""
    content = pa.Table.from_pylist([{"cell": cell, **row} for row in rows], SHARED_TABLES[table])
    write_table(shared_path(store, table, cell), content)


def publish(store: Store, table: str, key: str, source: Path) -> None:
    """A copy of an artifact's file, so that results outlive the artifact. It replaces a copy that differs."""
    path, content = shared_path(store, table, key), source.read_bytes()
    if not path.exists() or path.read_bytes() != content:
        write_whole(path, content)
