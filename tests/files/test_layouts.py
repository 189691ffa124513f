"""Each known layout in the forms that its vendor writes, and expressions for those that are not known."""

import csv
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from calibrant.data import Reader
from calibrant.data.predictions.table import AnswerTable, read_answers
from calibrant.data.predictions.traffic import load_answers
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.files.columns import id_column, label_column, text_columns, time_column
from calibrant.files.known_layouts import LAYOUTS
from calibrant.files.table import read_table

AT = "2026-03-02T10:00:00Z"


def content_of(name, records):
    if name.endswith(".gz"):
        return gzip.compress(records.encode())
    if isinstance(records, str):
        return records.encode()
    if name.endswith(".json"):
        return json.dumps(records, indent=1).encode()
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
        return file.getvalue()
    if name.endswith(".jsonl"):
        return "\n".join(map(json.dumps, records)).encode()
    writer = csv.DictWriter(text := io.StringIO(), dict.fromkeys(key for record in records for key in record))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def saved(folder, files):
    """The file, if there is one, and otherwise their folder."""
    for name, records in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content_of(name, records))
    return folder / next(iter(files)) if len(files) == 1 else folder


def rasa(text, intent="late", **more):
    parsed = {"intent": {"name": intent, "confidence": 0.9}, "intent_ranking": []}
    return {"event": "user", "timestamp": 1772445600.5, "text": text, "parse_data": parsed, "message_id": "m"} | more


RASA = [
    {"event": "session_started", "timestamp": 1},
    rasa("/greet"),
    rasa("a"),
    {"event": "bot", "text": "One moment"},
    rasa("EXTERNAL: remind"),
    rasa("b", "nlu_fallback"),
]
ES = [
    {"queryText": "a", "intent": {"name": "projects/p/1", "displayName": "late"}, "intentDetectionConfidence": 0.9},
    {"queryText": "b", "intent": {"displayName": "Sorry", "isFallback": True}, "intentDetectionConfidence": 1},
]
CX = [
    {"triggerEvent": "welcome", "match": {"matchType": "EVENT"}},
    {"text": "a", "match": {"intent": {"displayName": "late"}, "matchType": "INTENT", "confidence": 0.9}},
    {"text": "42", "match": {"matchType": "PARAMETER_FILLING", "confidence": 1}},
    {"text": "chat", "match": {"matchType": "PLAYBOOK", "confidence": 1}},
    {"transcript": "b", "match": {"matchType": "NO_MATCH", "confidence": 0.3}},
]
CX_NUMBERED = [
    each | {"match": each["match"] | {"matchType": number}} for each, number in zip(CX, (6, 1, 3, 9, 4), strict=True)
]
LEX = [
    {
        "inputTranscript": "a",
        "timestamp": AT,
        "requestId": "m",
        "sessionState": {"intent": {"name": "handed_over"}},
        "interpretations": [{"intent": {"name": "late"}, "nluConfidence": {"score": 0.9}}],
    },
    {"inputTranscript": "", "sessionState": {}, "interpretations": []},
    {"inputTranscript": "b", "missedUtterance": True, "interpretations": [{"intent": {"name": "FallbackIntent"}}]},
]
LEX_V1 = [
    {"inputTranscript": "a", "intent": "late", "nluIntentConfidence": "0.9", "missedUtterance": False},
    {"inputTranscript": "b", "missedUtterance": True},
]
WATCHED = [json.dumps(each) for each in LEX]
HEARD = [("", []), ("a", [{"intent": "late", "confidence": 0.9}, {"intent": "refund", "confidence": 0.2}]), ("b", [])]
WATSON = [
    {"log_id": "m", "request_timestamp": AT, "request": {"input": {"text": text}}, "response": {"intents": intents}}
    for text, intents in HEARD
]
TOP = [("a", "late"), ("b", "None")]
SCORED = [("a", "late"), ("b", "other")]
OWN_JSON = [json.dumps({"text": t, "intent": i, "score": 0.9}) for t, i in SCORED]


def luis(text, intent):
    return {"query": text, "intents": [{"intent": "refund", "score": 0.1}, {"intent": intent, "score": 0.9}]}


def ranked(label):
    return [{"label": "refund", "score": 0.1}, {"label": label, "score": 0.9}]


def request(name, text):
    messages = [{"role": "system", "content": "Classify."}, {"role": "user", "content": "An example"}]
    return {"custom_id": name, "method": "POST", "body": {"messages": [*messages, {"role": "user", "content": text}]}}


def completion(name, content, **more):
    body = {"choices": [{"message": {"role": "assistant", "content": content}} | more]}
    return {"id": "m", "custom_id": name, "response": {"status_code": 200, "body": body}, "error": None}


FAILED = {"custom_id": "2", "response": None, "error": {"code": "batch_expired"}}
RESPONSE = {
    "output": [{"type": "reasoning"}, {"type": "message", "content": [{"text": '{"intent": "late", "score": 0.9}'}]}]
}


def batch(first_answer):
    return {"in.jsonl": [request("1", "a"), request("2", "b")], "out.jsonl": [first_answer, FAILED]}, "", "m"


STATED = '{"label": "late", "confidence": 0.9}'
CALLED = {"output": [{"type": "reasoning"}, {"type": "function_call", "name": "route", "arguments": STATED}]}

# Each says `late` to "a" with a score of 0.9, and has no answer to "b". Some have a time and an id.
ANSWERS = {
    "rasa trackers": ({"t.jsonl": [{"sender_id": "s", "events": RASA[:3]}, {"events": RASA[3:]}]}, "1772445600.5", "m"),
    "rasa list of trackers": ({"t.json": [{"sender_id": "s", "events": RASA}]}, "1772445600.5", "m"),
    "rasa with a silent user": (
        {"1.json": {"events": [{"event": "action", "name": "action_listen"}, RASA[3]]}, "2.json": {"events": RASA}},
        "1772445600.5",
        "m",
    ),
    "rasa broker": ({"t.jsonl": RASA}, "1772445600.5", "m"),
    "rasa sql": (
        {"t.csv": [{"id": 1, "type_name": e["event"], "data": json.dumps(e)} for e in RASA]},
        "1772445600.5",
        "m",
    ),
    "rasa evaluation": (
        {
            "t.json": {
                "intent_evaluation": {
                    "predictions": [{"text": t, "predicted": i, "confidence": 0.9} for t, i in SCORED]
                }
            }
        },
        "",
        "",
    ),
    "es responses": ({"t.json": [{"responseId": "m", "queryResult": each} for each in ES]}, "", "m"),
    "es printed": ({"t.json": "\n".join(json.dumps({"queryResult": each}, indent=2) for each in ES)}, "", ""),
    "es from python": ({"t.json": json.dumps(ES).replace("Text", "_text").replace("Name", "_name")}, "", ""),
    "es flattened": (
        {
            "t.csv": "queryText,intent.name,intent.displayName,intent.isFallback,intentDetectionConfidence\n"
            "a,projects/p/1,late,False,0.9\nb,projects/p/2,Sorry,True,1\n"
        },
        "",
        "",
    ),
    "cx responses": ({"t.jsonl": [{"queryResult": each} for each in CX]}, "", ""),
    "cx logging": (
        {"t.json": [{"insertId": "m", "timestamp": AT, "jsonPayload": {"queryResult": e}} for e in CX]},
        AT,
        "m",
    ),
    "cx bigquery": ({"t.csv": [{"request_time": AT, "response": json.dumps({"queryResult": e})} for e in CX]}, AT, ""),
    "cx from python": ({"t.jsonl": [{"query_result": each} for each in CX_NUMBERED]}, "", ""),
    "es by hand": ({"t.csv": "query_text,intent,intent_detection_confidence\na,late,0.9\nb,,0\n"}, "", ""),
    "firehose": (
        {
            "stream-1.gz": "".join(
                json.dumps({"logEvents": [{"id": "3" * 56, "timestamp": 5, "message": each}]})
                for each in ["CWL CONTROL MESSAGE", *OWN_JSON]
            )
        },
        "5",
        "",
    ),
    "lambda's console": (
        {"t.csv": [{"timestamp": 5, "message": e} for e in ["START RequestId: 1", *OWN_JSON, "END"]]},
        "5",
        "",
    ),
    "orchestration": (
        {
            "t.jsonl": [
                {"result": {"query": t, "prediction": {"topIntent": i, "intents": {i: {"confidenceScore": 0.9}}}}}
                for t, i in TOP
            ]
        },
        "",
        "",
    ),
    "pipeline from numpy": ({"t.csv": [{"text": t, "pred": str(np.array(ranked(i)))} for t, i in SCORED]}, "", ""),
    "own answers beside a pipeline's": (
        {
            "t.jsonl": [
                {"text": t, "predicted": i, "score": 0.9, "scores": ranked("refund")}
                for t, i in [("a", "late"), ("b", None)]
            ]
        },
        "",
        "",
    ),
    "argilla 1 from pandas": (
        {
            "t.csv": [
                {"text": t, "prediction": [("refund", 0.1), (i, 0.9)], "annotation": "", "annotation_agent": ""}
                for t, i in SCORED
            ]
        },
        "",
        "",
    ),
    "argilla 1 from datasets": (
        {
            "t.parquet": [
                {"text": t, "prediction": ranked(i), "annotation": "x", "annotation_agent": ""} for t, i in SCORED
            ]
        },
        "",
        "",
    ),
    "openai fenced": batch(completion("1", f"```json\n{STATED}\n```")),
    "openai function call": batch({"id": "m", "custom_id": "1", "response": {"body": CALLED}}),
    "lex": ({"t.jsonl": LEX}, AT, "m"),
    "lex v1": ({"t.jsonl": LEX_V1}, "", ""),
    "cloudwatch subscription": (
        {"t.jsonl": [{"logEvents": [{"id": "1", "timestamp": 5, "message": each}]} for each in ["START", *WATCHED]]},
        AT,
        "m",
    ),
    "cloudwatch own json": (
        {
            "t.json": {
                "searchedLogStreams": [],
                "events": [
                    {"eventId": "1", "timestamp": 5, "message": json.dumps({"text": t, "intent": i, "score": 0.9})}
                    for t, i in SCORED
                ],
            }
        },
        "5",
        "",
    ),
    "cloudwatch console": ({"t.csv": [{"timestamp": 5, "message": each} for each in WATCHED]}, AT, "m"),
    "cloudwatch insights": ({"t.csv": [{"@timestamp": AT, "@message": json.dumps(each)} for each in LEX_V1]}, AT, ""),
    "cloudwatch insights json": ({"t.json": [{"@timestamp": AT, "@message": each} for each in LEX]}, AT, "m"),
    "cloudwatch query": ({"t.json": {"results": [[{"field": "@message", "value": e}] for e in WATCHED]}}, AT, "m"),
    "watson v1": ({"t.json": {"logs": WATSON, "pagination": {}}}, AT, "m"),
    "watson v2": ({"t.json": [e | {"response": {"output": e["response"]}} for e in WATSON]}, AT, "m"),
    "watson messages": ({"t.jsonl": [{"input": {"text": text}, "intents": said} for text, said in HEARD]}, "", ""),
    "luis log": (
        {
            "t.csv": [
                {"Query": t, "UTC DateTime": "03/02/2026 10:00:00", "Response": json.dumps(luis(t, i))} for t, i in TOP
            ]
        },
        "2026-03-02T10:00:00+00:00",
        "",
    ),
    "luis v2": ({"t.jsonl": [{"query": t, "topScoringIntent": {"intent": i, "score": 0.9}} for t, i in TOP]}, "", ""),
    "luis v3": (
        {"t.json": [{"query": t, "prediction": {"topIntent": i, "intents": {i: {"score": 0.9}}}} for t, i in TOP]},
        "",
        "",
    ),
    "clu": (
        {
            "t.jsonl": [
                {
                    "result": {
                        "query": t,
                        "prediction": {"topIntent": i, "intents": [{"category": i, "confidenceScore": 0.9}]},
                    }
                }
                for t, i in TOP
            ]
        },
        "",
        "",
    ),
    "pipeline top_k": ({"t.jsonl": [{"text": t, "output": [ranked(i)]} for t, i in SCORED]}, "", ""),
    "pipeline object": ({"t.jsonl": [{"text": t, "prediction": ranked(i)[1]} for t, i in SCORED]}, "", ""),
    "pipeline from pandas": ({"t.csv": [{"text": t, "pred": ranked(i)} for t, i in SCORED]}, "", ""),
    "pipeline parquet": ({"t.parquet": [{"text": t, "predictions": ranked(i)} for t, i in SCORED]}, "", ""),
    "zero-shot": (
        {"t.json": [{"sequence": t, "labels": [i, "refund"], "scores": [0.9, 0.1]} for t, i in SCORED]},
        "",
        "",
    ),
    "openai chat": (
        {
            "input.jsonl": [request("2", "b"), request("1", [{"type": "text", "text": "a"}])],
            "output.jsonl": [
                completion("1", "Late.", logprobs={"content": [{"logprob": -0.10536052}, {"logprob": 0}]})
            ],
            "output_errors.jsonl": [FAILED],
        },
        "",
        "m",
    ),
    "openai responses": (
        {
            "input.jsonl": [{"custom_id": name, "body": {"input": f"Classify: {name}"}} for name in "12"],
            "messages.csv": "custom_id,message\n1,a\n2,b\n",
            "output.jsonl": [{"custom_id": "1", "response": {"body": RESPONSE}}, FAILED],
        },
        "",
        "",
    ),
}


@pytest.mark.parametrize("name", ANSWERS)
def test_answers_and_logs(name, tmp_path):
    (files, *kept), said = ANSWERS[name], []
    table, keep = AnswerTable(str(saved(tmp_path, files))), [time_column(), id_column()]
    first, second = read_answers(table, ["late", "refund"], ["other"], keep=keep, say=said.append)
    assert (first.example, first.predicted, first.score) == (("a",), "late", pytest.approx(0.9))
    assert (second.example, second.predicted, list(first.kept)) == (("b",), None, kept)
    assert sum(" was read as " in line for line in said) == 1 and not any("skipped" in line for line in said)


def parts(text):
    return [{"text": word} for word in re.split("( )", text)]


def annotation(*labels, kind="choices", name="intent", **more):
    return {"result": [{"from_name": name, "type": kind, "value": {kind: list(labels)}}]} | more


def flat_responses(text, *given, question="topic"):
    values, statuses = zip(*given, strict=True) if given else (None, None)
    return {
        "text": text,
        f"{question}.responses": values and [*values],
        f"{question}.responses.status": statuses and [*statuses],
    }


def feedback(text, responses):
    return {"text": text, "label": responses, "label-suggestion": "late", "label-suggestion-metadata": {"score": 0.9}}


PHRASES = {"late": "a a", "refund": "b"}
UTTERANCES = [{"text": text, "intent": intent} for intent, text in (PHRASES | {"None": "c"}).items()]
SKILL = {
    "intents": [{"intent": intent, "examples": [{"text": text}]} for intent, text in PHRASES.items()],
    "counterexamples": [{"text": "c"}],
}
CX_AGENT = {
    "bot/agent.json": {"displayName": "bot"},
    "bot/flows/Start/Start.json": {"transitionRoutes": [{"intent": "late"}]},
    "bot/intents/late/late.json": {"displayName": "late"},
    "bot/intents/late/trainingPhrases/en.json": {"trainingPhrases": [{"parts": parts("a a"), "repeatCount": 2}]},
    "bot/intents/re%2ffund/re%2ffund.json": {"displayName": "refund"},
    "bot/intents/re%2ffund/trainingPhrases/pt-br.json": {"trainingPhrases": [{"parts": parts("b")}]},
    "bot/intents/sorry/sorry.json": {"displayName": "sorry", "isFallback": True},
    "bot/intents/sorry/trainingPhrases/en.json": {"trainingPhrases": [{"parts": parts("c")}]},
    "bot/intents/unused/trainingPhrases/en.json": {},
}
ARGILLA = [
    flat_responses("c"),
    flat_responses("a a", ("late", "submitted"), ("refund", "draft")),
    flat_responses("d", ("late", "submitted"), ("refund", "submitted")),
    flat_responses("b", ("refund", None)),
]
DROPPED = {"no label": 1, "several labels": 1}

# Each has "a a" as `late` and "b" as `refund`. Its other rows are out of scope under this label, or are dropped.
LABELS = {
    "es agent": (
        {
            "intents/a_b.json": {"name": "late"},
            "intents/a_b_usersays_en.json": [{"data": parts("a a")}, {"data": parts("@sys.any:x"), "isTemplate": True}],
            "intents/refund_usersays_de.json": [{"data": parts("b")}],
            "entities/item_entries_en.json": [{"value": "lamp", "synonyms": ["lamp"]}],
        },
        {},
    ),
    "es intents, each in one file": (
        {
            f"{i}.json": {"name": i, "userSays": [{"data": parts(t)}], "fallbackIntent": i == "sorry"}
            for i, t in (PHRASES | {"sorry": "c"}).items()
        },
        "sorry",
    ),
    "labels beside cloudwatch's messages": (
        {"t.csv": [{"message": json.dumps(LEX[0] | {"inputTranscript": t}), "label": i} for i, t in PHRASES.items()]},
        {},
    ),
    "argilla from numpy": (
        {
            "t.csv": [
                {key: np.array(cell) if isinstance(cell, list) else cell for key, cell in each.items()}
                for each in ARGILLA
            ]
        },
        DROPPED,
    ),
    "argilla feedback by key": (
        {
            "t.jsonl": [
                feedback(t, {"value": ["x", i], "status": ["discarded", "submitted"]}) for i, t in PHRASES.items()
            ]
        },
        {},
    ),
    "doccano csv for each user": (
        {
            "admin.csv": "id,text,label,Comments\n1,a a,late,\n2,b,refund,\n3,d,late,\n",
            "second.csv": "id,text,label,Comments\n1,a a,late,\n2,b,,\n3,d,refund,unsure\n",
        },
        {"several labels": 1},
    ),
    "cx agent": (CX_AGENT, "sorry"),
    "listed intents": (
        {
            "t.json": {
                "intents": [{"displayName": i, "trainingPhrases": [{"parts": parts(t)}]} for i, t in PHRASES.items()]
            }
        },
        {},
    ),
    "watson dialog": ({"t.json": SKILL}, "Irrelevant"),
    "watson actions": ({"t.json": {"type": "action", "workspace": SKILL}}, "Irrelevant"),
    "clu": (
        {"t.json": {"metadata": {}, "assets": {"intents": [{"category": "late"}], "utterances": UTTERANCES}}},
        "None",
    ),
    "label studio": (
        {
            "t.json": [
                {"id": 1, "data": {"review": "c"}, "annotations": [], "predictions": [annotation("late")]},
                {
                    "id": 2,
                    "data": {"review": "a a"},
                    "annotations": [annotation("refund"), annotation("late", ground_truth=True)],
                },
                {
                    "id": 3,
                    "data": {"review": "b"},
                    "annotations": [
                        annotation("refund"),
                        annotation("late", was_cancelled=True),
                        annotation("sad", name="mood"),
                    ],
                },
                {"id": 4, "data": {"review": "d"}, "annotations": [annotation("refund"), annotation("late")]},
                {"id": 5, "data": {"review": "e"}, "annotations": [{"result": [], "was_cancelled": True}]},
            ]
        },
        DROPPED | {"no submitted label": 1},
    ),
    "label studio taxonomy": (
        {
            "t.json": [
                {"data": {"message": t, "n": 1}, "completions": [annotation([i], kind="taxonomy", name="x")]}
                for i, t in PHRASES.items()
            ]
        },
        {},
    ),
    "label studio storage": (
        {
            f"{n}.json": annotation(i, task={"id": len(t), "data": {"text": t}})
            for n, (i, t) in enumerate([*PHRASES.items()] * 2)
        },
        {},
    ),
    "label studio csv": (
        {
            "t.csv": "annotation_id,annotator,id,sentiment,text\n,,1,,c\n1,1,2,late,a a\n2,2,2,late,a a\n"
            "3,1,3,refund,b\n4,2,3,,b\n5,1,4,late,d\n6,2,4,refund,d\n"
        },
        DROPPED,
    ),
    "argilla": ({"t.jsonl": ARGILLA}, DROPPED),
    "argilla by column": (
        {"t.json": {"id": [1, 2], "text": [*PHRASES.values()], "label.responses": [[each] for each in PHRASES]}},
        {},
    ),
    "argilla parquet": ({"t.parquet": ARGILLA}, DROPPED),
    "argilla from pandas": ({"t.csv": ARGILLA}, DROPPED),
    "argilla with two questions": (
        {
            "t.json": [
                flat_responses(t, (i, "submitted"), question="intent") | flat_responses(t, ("ok", "submitted"))
                for i, t in PHRASES.items()
            ]
        },
        {},
    ),
    "argilla nested": (
        {
            "t.json": [
                {"fields": {"body": t}, "status": status, "responses": {"q": [{"value": i, "user_id": "u"}]}}
                for t, i, status in [
                    ("a a", "late", "completed"),
                    ("b", "refund", "completed"),
                    ("c", "late", "pending"),
                ]
            ]
        },
        {"no submitted label": 1},
    ),
    "argilla feedback": (
        {
            "t.jsonl": [
                feedback(t, [{"value": i, "status": "submitted"}, {"value": "x", "status": "discarded"}])
                for i, t in PHRASES.items()
            ]
        },
        {},
    ),
    "argilla 1": (
        {
            "t.jsonl": [
                {"text": t, "annotation": i, "annotation_agent": "u", "prediction": ranked("x"), "status": status}
                for t, i, status in [
                    ("a a", "late", "Validated"),
                    ("b", "refund", "Validated"),
                    ("c", "late", "Discarded"),
                ]
            ]
        },
        {"no submitted label": 1},
    ),
    "doccano for each user": (
        {
            f"{user}.jsonl": [
                {"id": n, "text": t, "label": i, "Comments": []}
                for n, (t, i) in enumerate(zip(["a a", "b", "d"], labels, strict=True))
            ]
            for user, labels in (("admin", [["late"], ["refund"], ["late"]]), ("second", [["late"], [], ["refund"]]))
        },
        {"several labels": 1},
    ),
    "doccano csv": ({"t.csv": "id,data,label\n1,c,\n2,a a,late\n3,b,refund\n4,d,late#refund\n"}, DROPPED),
    "doccano csv, edited": ({"t.csv": "ID,Data,Label,\n2,a a,late,\n3,b,refund,\n"}, {}),
    "label studio csv, edited": ({"t.csv": "annotation_id,annotator,Topic ,text\n1,1,late,a a\n2,1,refund,b\n"}, {}),
    "doccano intents": (
        {"t.jsonl": [{"id": t, "text": t, "cats": [i], "entities": []} for i, t in PHRASES.items()]},
        {},
    ),
}


@pytest.mark.parametrize("name", LABELS)
def test_projects_and_labels(name, tmp_path):
    (files, rest), reader = LABELS[name], Reader(None)
    tables = OwnData("t", str(saved(tmp_path, files))).read(reader)
    outside, dropped = ({rest: "c"}, {}) if isinstance(rest, str) else ({}, rest)
    assert sorted((row.label, *row.example) for row in tables.train) == sorted((PHRASES | outside).items())
    assert list(tables.out_of_scope_labels) == [*outside]
    assert {reason.partition(" in ")[0]: count for reason, count in reader.dropped.items()} == dropped
    assert sum(" was read as " in line for line in reader.notes) == 1


def test_an_agents_zip_names_what_it_skips_and_where_picks_a_language(tmp_path):
    with zipfile.ZipFile(tmp_path / "agent.zip", "w") as archive:
        for name, content in CX_AGENT.items():
            archive.writestr(name, content_of(name, content))
    said, wanted = [], [*text_columns(None), label_column(None)]
    records = read_table(tmp_path / "agent.zip", wanted, say=said.append, where="language == 'en'")
    assert [record.cells for record in records] == [("a a", "late"), ("c", "sorry")]
    assert said[-1].endswith("were skipped: bot/agent.json, bot/flows/Start/Start.json")


@pytest.mark.parametrize("tool", ["label studio", "label studio's data", "argilla", "argilla 1"])
def test_a_labelling_tools_file_may_hold_the_answers_too(tool, tmp_path):
    def record(text, label):
        if tool == "argilla 1":
            return feedback(text, [{"value": label, "status": "submitted"}])
        if tool == "argilla":
            return flat_responses(text, (label, "submitted")) | {
                "topic.suggestion": "late",
                "topic.suggestion.score": 0.9,
            }
        task = {"data": {"text": text}, "annotations": [annotation(label)]}
        in_data = {"data": {"text": text, "predicted": "late", "score": 0.9}}
        return task | ({"predictions": [annotation("late", score=0.9)]} if tool == "label studio" else in_data)

    path = saved(tmp_path, {"t.json": [record(text, label) for label, text in PHRASES.items()]})
    corpus, answers = load_answers(OwnData("t"), AnswerTable(str(path)), Reader(None))
    assert (corpus.traffic.labels.tolist(), answers.predicted.tolist()) == ([0, 1], [0, 0])
    assert answers.scores.tolist() == [0.9, 0.9]


def test_a_suggestion_that_is_named_is_never_the_response(tmp_path):
    path = saved(tmp_path, {"t.jsonl": [feedback("a", [{"value": "refund", "status": "submitted"}])]})
    (answer,) = read_answers(AnswerTable(str(path), "label-suggestion"), ["late", "refund"])
    assert answer.predicted == "late"


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"id": 1, "data": "02/03/2026", "message": "a", "label": "late"}, None),
        ({"id": 1, "text": "a", "category": "late", "labels": ["urgent"], "comments": []}, None),
        ({"text": "a", "label": "late", "events": [{"event": "opened"}]}, None),
        ({"text": "a", "label": "late", "bot.responses": ["Sorry"], "reply-suggestion": "Sorry"}, None),
        ({"id": 1, "timestamp": 5, "message": {"text": "a"}, "label": "late"}, ["message.text"]),
        ({"query_text": "a", "language_code": "en", "intent": "late"}, ["query_text"]),
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_an_ordinary_table_has_no_layout(name, record, text, tmp_path):
    said = []
    (row,) = read_table(saved(tmp_path, {name: [record]}), [*text_columns(text), label_column(None)], say=said.append)
    assert (row.cells, said) == (("a", "late"), [])


def test_one_of_several_questions_is_taken_for_all_rows_and_named(tmp_path):
    path = saved(tmp_path, {"t.csv": "annotation_id,annotator,category,sentiment,text\n1,1,,sad,a\n2,1,late,glad,b\n"})
    for name, labels in ((None, ["", "late"]), ("sentiment", ["sad", "glad"])):
        said = []
        assert [row.cells[0] for row in read_table(path, [label_column(name)], say=said.append)] == labels
        assert said[-1] == "the labels are those of 'category', unless `label` names 'sentiment'"


def test_a_column_that_a_layout_hides_is_named(tmp_path):
    path, said = saved(tmp_path, {"t.jsonl": [{"text": "a", "score": 5, "pred": ranked("late")}]}), []
    (answer,) = read_answers(AnswerTable(str(path)), ["late"], say=said.append)
    assert answer.score == 0.9 and "own column 'score' gave way" in said[-1]


def test_a_file_to_label_is_not_taken_for_the_log_that_it_came_from(tmp_path):
    path = saved(tmp_path, {"audit.csv": [{"row_key": "m1", "text": "own"} | LEX_V1[0]]})
    assert [record.cells for record in read_table(path, text_columns(None))] == [("own",)]


def test_a_vendors_own_intent_is_never_taken_for_the_truth(tmp_path):
    with pytest.raises(InputError, match="name yours with `label`, or give the true labels as `traffic`"):
        load_answers(OwnData("t"), AnswerTable(str(saved(tmp_path, {"t.jsonl": LEX_V1}))), Reader(None))


def test_a_batch_takes_its_labels_from_the_table_beside_it_and_invented_ones_are_refusals(tmp_path):
    output = [completion("3", "shipping_delay"), completion("1", '{"kind": "late"}'), completion("2", "refund")]
    files = {"out.jsonl": output, "gold.csv": "custom_id,text,label\n1,a,late\n2,b,refund\n3,c,late\n4,d,late\n"}
    corpus, answers = load_answers(OwnData("t"), AnswerTable(str(saved(tmp_path, files) / "out.jsonl")), Reader(None))
    assert (corpus.traffic.labels.tolist(), answers.predicted.tolist()) == ([0, 0, 1], [-1, 0, 1])
    assert "1 request(s) of gold.csv have no answer" in " ".join(corpus.notes)


@pytest.mark.parametrize(
    ("beside", "message"),
    [({}, "put the batch's input file"), ({f"{t}.jsonl": [request("1", t)] for t in "ab"}, "the same custom_id")],
)
def test_a_batch_without_one_clear_input_is_refused(beside, message, tmp_path):
    path = saved(tmp_path, {"out.jsonl": [completion("1", "late")]} | beside)
    with pytest.raises(InputError, match=message):
        list(read_answers(AnswerTable(str(path)), ["late"]))


UNKNOWN = [
    {
        "kind": kind,
        "turn": {"said": [{"words": text}], "gold-label": "late"},
        "nlu": json.dumps({"top": [["late", 0.9]]}),
    }
    for kind, text in (("user", "a"), ("bot", "b"))
]


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv", "t.parquet", "t.json"])
def test_the_paths_that_a_refusal_shows_are_its_remedy(name, tmp_path):
    content = {"tags": [{"a": 1}], "page": {"turns": UNKNOWN}} if name == "t.json" else UNKNOWN
    path, text, label = saved(tmp_path, {name: content}), "turn.said[0].words", 'turn."gold-label"'
    with pytest.raises(InputError, match="name yours with `text`") as raised:
        OwnData("t", str(path)).read(Reader(None))
    assert all(f"'{each}'" in str(raised.value) for each in (text, label, "nlu.top[0][0]"))
    with pytest.raises(InputError, match=r"'nlu\.top\[0\]\[0\]'.*name yours with `predicted`"):
        list(read_answers(AnswerTable(str(path)), ["late"], text=[text]))
    table = AnswerTable(str(path), "nlu.top[0][0]", "nlu.top[0][1]")
    (answer,) = read_answers(table, ["late"], text=[text], keep=[label], where="kind == 'user'")
    assert answer[:5] == (("a",), "late", 0.9, {}, ("late",))


@pytest.mark.parametrize(
    ("column", "whole", "predicted"),
    [("pred", ranked("late"), None), ("@message", LEX[0], None), ("own", {"said": "late"}, "own.said")],
)
def test_json_that_was_cut_in_a_cell_is_no_refusal(column, whole, predicted, tmp_path):
    cell = json.dumps(whole)
    path, damaged = saved(tmp_path, {"t.csv": [{"text": "a", column: each} for each in (cell, cell[:-3])]}), []
    with pytest.raises(InputError, match="line 3: the JSON in a cell is cut"):
        list(read_answers(AnswerTable(str(path), predicted), ["late"]))
    (answer,) = read_answers(AnswerTable(str(path), predicted), ["late"], damaged=damaged.append)
    assert (answer.predicted, damaged) == ("late", ["t.csv, line 3"])


def test_json_in_a_cell_is_no_message(tmp_path):
    path = saved(tmp_path, {"t.csv": [{"time": AT, "message": json.dumps({"said": "a"})}]})
    with pytest.raises(InputError, match=r"are JSON, not messages; .* message\.said"):
        next(read_table(path, text_columns(None)))
    assert next(read_table(path, text_columns(["message.said"]))).cells == ("a",)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("kind = 'user'", "not a JMESPath expression"),
        ('kind != "bot"', "compares with 'bot', which is no column"),
        ("n > `1`", r"write to_number\(COLUMN\)"),
        ("startswith(kind, 'u')", "Unknown function"),
    ],
)
def test_a_where_that_cannot_mean_what_was_meant(where, message, tmp_path):
    with pytest.raises(InputError, match=message):
        list(read_table(saved(tmp_path, {"t.csv": "text,kind,n\na,user,2\n"}), text_columns(None), where=where))


def test_the_manual_lists_every_layout():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    assert [layout.name for layout in LAYOUTS if layout.name not in manual] == []
