-- Which classifier to ship, and which of its intents to automate, for each suite's latest run.

CREATE OR REPLACE VIEW side_by_side AS
SELECT run_id, suite, s.* EXCLUDE (run_id)
FROM stored.side_by_side s JOIN latest_runs USING (run_id) SEMI JOIN stored.classifiers USING (run_id, dataset);

-- A combination pays for each member that answers every message, and for its share of the one that it spares.
CREATE OR REPLACE VIEW classifiers AS
WITH compared AS MATERIALIZED (
    SELECT c.*, suite, k.settings, k.settings ->> 'costly' AS member, (k.settings ->> 'asked')::DOUBLE AS asked
    FROM stored.classifiers c JOIN latest_runs USING (run_id)
    LEFT JOIN stored.checkpoints k
      ON (k.run_id, k.dataset, k.model, k.training, k.seed) = (c.run_id, c.dataset, c.model, c.training, c.seed)
     AND coalesce(k.split_seed = c.split_seed, true)
), of_models AS (
    SELECT run_id, dataset, model AS payer, training AS its_training, sum(input_tokens) / sum(n) AS input_tokens,
           sum(output_tokens) / sum(n) AS output_tokens, sum(request_seconds) / sum(n) AS request_seconds
    FROM stored.row_sets WHERE row_set IN ('test', 'out_of_scope') AND run_id IN (SELECT run_id FROM compared) GROUP BY ALL
), payments AS (
    SELECT run_id, dataset, classifier, input_tokens, output_tokens, request_seconds
    FROM compared JOIN of_models USING (run_id, dataset)
    WHERE (payer = model AND its_training = training)
       OR (payer IS DISTINCT FROM member AND list_contains((settings -> 'members')::VARCHAR[], payer))
    UNION ALL
    SELECT run_id, dataset, classifier, asked * (settings ->> 'input_tokens')::DOUBLE,
           asked * (settings ->> 'output_tokens')::DOUBLE, asked * (settings ->> 'request_seconds')::DOUBLE
    FROM compared
), costs AS (
    SELECT run_id, dataset, classifier, sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
           sum(request_seconds) AS request_seconds
    FROM payments GROUP BY ALL
), accuracies AS (
    SELECT run_id, dataset, model, training, seed, split_seed, series, value AS accuracy
    FROM cells JOIN stored.figures USING (run_id, cell) WHERE (eval_set, metric) = ('test', 'accuracy') AND NOT ablation
)
SELECT run_id, suite, dataset, classifier, model, training, seed, split_seed, series, which, to_ship, verdict, standing,
       accuracy, member, asked, input_tokens, output_tokens, request_seconds
FROM compared LEFT JOIN costs USING (run_id, dataset, classifier)
LEFT JOIN accuracies USING (run_id, dataset, model, training, seed, split_seed, series);

CREATE OR REPLACE VIEW classifier_curves AS
SELECT run_id, suite, dataset, classifier, unnest(accepted) AS accepted, unnest(error) AS error
FROM stored.classifiers JOIN latest_runs USING (run_id);

CREATE OR REPLACE VIEW intent_verdicts AS
SELECT run_id, suite, dataset, model, training, seed, split_seed, method, series, v.* EXCLUDE (cell)
FROM stored.advised JOIN stored.intent_verdicts v USING (cell);
