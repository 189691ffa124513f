"""What vendors and labelling tools write, as data. docs/data.md lists these layouts, and layouts.py applies them."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Layout:
    """Each field but `name`, `file`, `described_in`, `questions` and `joined_by` is a JMESPath expression.

    The first that fits is taken. One that has only `records` is a wrapping, and what it holds is recognised in turn.
    """

    name: str
    # True of one of a file's first records.
    when: str
    # The records that one of the file's own holds.
    records: str = ""
    # True of those that are a person's message.
    is_message: str = ""
    text: str = ""
    label: str = ""
    predicted: str = ""
    score: str = ""
    time: str = ""
    id: str = ""
    # These two see the fields above too: the classifier gave up, and the label means out of scope.
    is_refusal: str = ""
    is_outside: str = ""
    # Of a record without a label: a labeller has seen it.
    is_passed_over: str = ""
    # Equal for the records that are several people's labels for one message.
    task: str = ""
    # A pattern for the files of a project that hold its rows. The other JSON files under its `root` hold none.
    file: str = ""
    # The file, relative to that root, whose content the record has as `about`. It has the pattern's groups too.
    described_in: str = ""
    # A pattern for the columns of questions. In the expressions, <question> stands for the pattern's group.
    questions: str = ""
    # The column by which the other tables of the folder give a record its text, if it has none.
    joined_by: str = ""

    @property
    def gives_columns(self) -> bool:
        """False of a wrapping."""
        return bool(self.text or self.label or self.predicted)


_PROJECT = r"(?P<root>.*?/)"
_DIALOGFLOW = "from_json(queryResult || jsonPayload.queryResult || response.queryResult)"
# Python's client writes a match type as its number.
_MATCH_TYPE = "to_number(match.matchType) || match.matchType"
_NOT_CLASSIFIED = '`["DIRECT_INTENT", 2, "PARAMETER_FILLING", 3, "NO_INPUT", 5, "EVENT", 6, "PLAYBOOK", 9]`'
_IS_RASA_EVENT = "event == 'user' && parse_data || event == 'action' && name == 'action_listen'"
_WATSON_INTENTS = "(response.output.intents || response.intents || output.intents || intents)[]"
_AZURE = "(from_json(Response || result) || @)"
_PIPELINE = "from_json(prediction || predictions || pred || preds || output || outputs || result || results || scores)"
_LIKELIEST = f"max_by([{_PIPELINE}][][], &score)"
_COMPLETION = (
    "response.body | (choices[0] | message.content || message.tool_calls[0].function.arguments || text)"
    " || (output[?type == 'function_call'].arguments || output[?type == 'message'].content[].text | [0])"
)
_NAMES = ("label", "intent", "class", "category", "choice", "sentiment", "topic")
_NAMED_LABEL = " || ".join(_NAMES)
_ANNOTATIONS = "(annotations || completions)[?!was_cancelled && !skipped] | ([?ground_truth] || @)"
_CHOSEN = f"{_ANNOTATIONS} | [].result[] | [?value.choices || value.taxonomy]"
_IS_NAMED = " || ".join(f"from_name == '{name}'" for name in _NAMES[:4])


def _only_value(of: str) -> str:
    return f"(length({of}) == `1` && values({of})[0] || `null`)"


LAYOUTS = (
    # Wrappings
    Layout(
        "CloudWatch's events",
        when="(events || logEvents)[0] | message && timestamp && !event",
        records="events || logEvents",
    ),
    Layout(
        "CloudWatch's query results",
        when="results[0][?field == '@message']",
        records="""results[*].{"@message": [?field == '@message'].value | [0],
                               "@timestamp": [?field == '@timestamp'].value | [0]}""",
    ),
    Layout(
        "JSON in CloudWatch's messages",
        # A subscription's events have ids of 56 digits. Lambda writes lines of its own around a function's.
        when=""" "@message".* || message.* && (ingestionTime || eventId || logStreamName || length(id) == `56`)
                || message.inputTranscript || starts_with(message || "@message", 'START RequestId: ')""",
        records="""spread(merge(without(@, ['id', 'message', '@message']), {timestamp: timestamp || "@timestamp"}),
                          [from_json(message || "@message")])""",
    ),
    Layout(
        "Rasa's trackers",
        when=f"events[?{_IS_RASA_EVENT}]",
        records="spread({sender_id: sender_id || conversation_id}, from_json(events))",
    ),
    Layout("Rasa's SQL tracker store", when="type_name && data.event", records="spread(@, [from_json(data)])"),
    Layout("Rasa's evaluation", when="intent_evaluation.predictions", records="intent_evaluation.predictions"),
    Layout("pages of Watson's logs", when="logs[0].request", records="logs"),
    Layout(
        "Label Studio's stored annotations",
        when="task.data && has(@, 'result')",
        records="[{id: task.id, data: task.data, annotations: [@]}]",
    ),
    # Training projects
    Layout(
        "a Dialogflow ES agent",
        file=_PROJECT + r"(?P<folder>(?:intents/)?)(?P<intent>[^/]+)_usersays_(?P<language>[\w-]+)\.json",
        described_in="{folder}{intent}.json",
        when="data[0].text",
        is_message="!isTemplate",
        text="join('', data[].text)",
        label="about.name || intent",
        is_outside="about.fallbackIntent",
    ),
    Layout(
        "a Dialogflow ES intent",
        when="name && has(@, 'userSays')",
        records="spread({intent: name, fallbackIntent: fallbackIntent}, userSays)",
        is_message="!isTemplate",
        text="join('', data[].text)",
        label="intent",
        is_outside="fallbackIntent",
    ),
    Layout(
        "a Dialogflow CX agent",
        file=_PROJECT + r"intents/(?P<intent>[^/]+)/trainingPhrases/(?P<language>[\w-]+)\.json",
        described_in="intents/{intent}/{intent}.json",
        when="about",
        records="spread({about: about, language: language}, trainingPhrases || `[]`)",
        text="join('', parts[].text)",
        label="about.displayName",
        is_outside="about.isFallback || label == 'Default Negative Intent'",
    ),
    Layout(
        "Dialogflow's intents",
        when="(intents[] || [@])[?displayName && trainingPhrases]",
        records="(intents || [@])[].spread({intent: displayName, isFallback: isFallback}, trainingPhrases)[]",
        text="join('', parts[].text)",
        label="intent",
        is_outside="isFallback",
    ),
    Layout(
        "a Watson skill",
        when="(workspace || @).intents[?intent && examples[0].text]",
        records="""(workspace || @) | [intents[].spread({intent: intent}, examples)[],
                   spread({intent: 'Irrelevant', is_counterexample: `true`}, counterexamples || `[]`)][]""",
        label="intent",
        is_outside="is_counterexample",
    ),
    Layout(
        "a LUIS app",
        when="luis_schema_version && utterances",
        records="utterances",
        label="intent",
        is_outside="intent == 'None'",
    ),
    Layout(
        "a CLU project",
        when="assets.utterances",
        records="assets.utterances",
        label="intent",
        is_outside="intent == 'None'",
    ),
    # Answers and logs
    Layout(
        "Rasa's events",
        when=_IS_RASA_EVENT,
        # A button sends /intent, and a reminder EXTERNAL: intent. The classifier sees neither.
        is_message="event == 'user' && text && !starts_with(text, '/') && !starts_with(text, 'EXTERNAL: ')",
        text="text",
        predicted="parse_data.intent.name",
        score="parse_data.intent.confidence",
        time="timestamp",
        id="message_id || parse_data.message_id",
    ),
    Layout(
        "Rasa's test results",
        file=_PROJECT + r"intent_(?:errors|successes)\.json",
        when="intent_prediction",
        label="intent",
        predicted="intent_prediction.name",
        score="intent_prediction.confidence",
    ),
    Layout(
        "Dialogflow's answers",
        when=f"{_DIALOGFLOW}.queryText || ({_DIALOGFLOW} || @).match.matchType"
        " || queryText && (has(@, 'intentDetectionConfidence') || intent.displayName)",
        records=f"spread(@, [{_DIALOGFLOW} || @])",
        is_message=f"(queryText || text || transcript) && !contains({_NOT_CLASSIFIED}, {_MATCH_TYPE})",
        text="queryText || text || transcript",
        predicted="match.intent.displayName || intent.displayName || intent.name"
        " || ([intent][?type(@) == 'string'] | [0])",
        score="not_null(match.confidence, intentDetectionConfidence)",
        time="timestamp || request_time || time",
        id="responseId || jsonPayload.responseId || response.responseId || insertId || id",
        is_refusal="is_true(intent.isFallback) || action == 'input.unknown'"
        f" || contains(['NO_MATCH', `4`], {_MATCH_TYPE})",
    ),
    Layout(
        "Lex V2's answers",
        when="interpretations[0].intent || inputTranscript && sessionState",
        is_message="inputTranscript || !has(@, 'inputTranscript')",
        text="inputTranscript",
        predicted="interpretations[0].intent.name || sessionState.intent.name",
        score="interpretations[0] | nluConfidence.score || nluConfidence",
        time="timestamp",
        id="requestId",
        is_refusal="is_true(missedUtterance)",
    ),
    Layout(
        "Lex V1's answers",
        when="has(@, 'nluIntentConfidence') || inputTranscript && has(@, 'missedUtterance')",
        is_message="inputTranscript || !has(@, 'inputTranscript')",
        text="inputTranscript",
        predicted="intentName || intent",
        score="nluIntentConfidence.score || nluIntentConfidence",
        time="timestamp",
        id="requestId",
        is_refusal="is_true(missedUtterance)",
    ),
    Layout(
        "Watson's answers",
        when=f"({_WATSON_INTENTS} | [?intent && has(@, 'confidence')]) || request.input && request_timestamp",
        is_message="request.input.text || input.text || type(from_json(not_null(request, input))) != 'object'",
        text="request.input.text || input.text",
        predicted=f"max_by({_WATSON_INTENTS}, &confidence).intent",
        score=f"max({_WATSON_INTENTS}.confidence)",
        time="request_timestamp",
        id="log_id",
    ),
    Layout(
        "LUIS's or CLU's answers",
        when=f"{_AZURE} | topScoringIntent || prediction.topIntent || query && intents[?intent && has(@, 'score')]",
        text=f"Query || {_AZURE}.query",
        # A log's intents are in no order.
        predicted=f"{_AZURE} | topScoringIntent.intent || prediction.topIntent || max_by(intents, &score).intent",
        score=f"{_AZURE} | topScoringIntent.score || max(intents[].score || prediction.intents.*.score"
        " || prediction.intents[].confidenceScore || prediction.intents.*.confidenceScore)",
        time="""utc_time("UTC DateTime", '%m/%d/%Y %H:%M:%S') || "UTC DateTime" """,
        is_refusal="predicted == 'None'",
    ),
    Layout(
        "OpenAI's batch output",
        when="custom_id && (response.body || has(@, 'response') && error)",
        joined_by="custom_id",
        predicted=f"{_COMPLETION} | {_NAMED_LABEL} || {_only_value('from_json(@)')} || @",
        score=f"({_COMPLETION} | confidence || score) || (response.body | (choices[0].logprobs.content[].logprob"
        " || output[].content[].logprobs[].logprob || `null`) | exp(sum(@)))",
        time="response.body.created || response.body.created_at",
        id="id",
    ),
    Layout(
        "OpenAI's batch input",
        when="custom_id && (body.messages || body.input || body.prompt)",
        text="body | ((messages || input)[?role == 'user'].content | [-1] | join(' ', [].text || `null`) || @)"
        " || input || prompt",
    ),
    # Labels
    Layout(
        "Label Studio's tasks",
        when="data.* && (has(@, 'annotations') || has(@, 'completions'))",
        records="[merge(from_json(data), @)]",
        text=f"data.text || {_only_value('data')}",
        label=f"{_CHOSEN} | ([?{_IS_NAMED}] || @)[].value | [].choices[] || [].taxonomy[*].join('/', @)",
        predicted="predictions[-1].result[].value.choices[] | [0]",
        score="predictions[-1] | not_null(score, result[0].score)",
        is_passed_over="annotations || completions || cancelled_annotations > `0`",
        task="id",
    ),
    Layout(
        "Label Studio's table",
        when="has(@, 'annotation_id') && has(@, 'annotator')",
        questions=f"({'|'.join(_NAMES)}|taxonomy)",
        label=""" "<question>" | [0].taxonomy[*].join('/', @) || @""",
        is_passed_over="annotation_id",
        task="id",
    ),
    Layout(
        "Argilla's records",
        when="keys(@)[?contains(@, '.responses.') || @ == 'label.responses'] && type(id) != 'array'",
        questions=r"(.+)\.responses",
        label="""zip(from_json("<question>.responses"), from_json("<question>.responses.status") || `[]`)
                 [?[1] != 'draft' && [1] != 'discarded'][0]""",
        predicted='"<question>.suggestion"',
        score='"<question>.suggestion.score"',
        is_passed_over="""from_json("<question>.responses")""",
    ),
    Layout(
        "Argilla's nested records",
        when="fields.* && has(@, 'responses')",
        records="[merge(from_json(fields), @)]",
        questions=r"responses\.(.+)",
        text=f"fields.text || {_only_value('fields')}",
        # Where a response has no status, only its record's tells that it was submitted.
        label="""responses."<question>"[?status == 'submitted'].value
                 || (status != 'pending' && responses."<question>"[?!status].value || `null`)""",
        predicted='suggestions."<question>".value',
        score='suggestions."<question>".score',
        is_passed_over='responses."<question>"',
    ),
    Layout(
        "Argilla 1's feedback records",
        when="keys(@)[?ends_with(@, '-suggestion-metadata')]",
        questions=r"(.+)-suggestion",
        # A list of responses, or a list for each of their keys.
        label=""" "<question>" | [?status == 'submitted'].value || zip(value, status)[?[1] == 'submitted'][0]""",
        predicted='"<question>-suggestion"',
        score='"<question>-suggestion-metadata".score',
        is_passed_over="""from_json("<question>")""",
    ),
    Layout(
        "Argilla 1's records",
        when="has(@, 'annotation') && has(@, 'annotation_agent')",
        text="text || inputs.text",
        label="[@][?status != 'Discarded' && status != 'Edited'].annotation",
        # Objects in a dataset, and pairs in a data frame.
        predicted="max_by(from_json(prediction), &(score || [1])) | label || [0]",
        score="max(prediction[*].not_null(score, [1]))",
        is_passed_over="status == 'Discarded'",
    ),
    Layout(
        "doccano's export",
        # Ordinary tables have `comments` too, and `data` is a date in several languages.
        when="has(@, 'id') && (contains(keys(@), 'Comments') && contains(keys(@), 'label') && has(@, 'text')"
        " || has(@, 'annotation_approver') || text && type(cats) == 'array')"
        " || length(keys(@)[?@]) == `3` && has(@, 'id') && has(@, 'label') && type(data) == 'string'",
        text="text || data",
        label="not_null(cats, label, labels)",
        task="id",
    ),
    # Last, since a labelling tool may keep such answers beside its labels
    Layout(
        "a zero-shot pipeline's answers",
        when=f"[@, {_PIPELINE}][?sequence && labels[0] && scores[]]",
        records=f"spread(@, [@, {_PIPELINE}][?sequence] | [:1] || [`{{}}`])",
        text="sequence || text",
        predicted="labels[0]",
        score="scores[0]",
    ),
    Layout(
        "a transformers pipeline's answers",
        when=f"{_LIKELIEST} | has(@, 'label')",
        predicted=f"{_LIKELIEST}.label",
        score=f"{_LIKELIEST}.score",
    ),
)
