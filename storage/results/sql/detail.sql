-- Curves and examples from the predictions of each suite's latest run, for its lowest seed.

CREATE OR REPLACE VIEW certificates AS
SELECT run_id, suite, dataset, model, training, seed, method, series, c.* EXCLUDE (cell, is_stated), split_seed
FROM stored.advised JOIN stored.certificates c USING (cell);

CREATE OR REPLACE VIEW cascades AS
SELECT a.run_id, suite, dataset, model, training, seed, split_seed, method, member, ask, asked, f.value AS accuracy,
       max_error, certified, if(certified, test_accepted, NULL) AS accepted, if(certified, test_error, NULL) AS error
FROM stored.asking a LEFT JOIN stored.certificates USING (cell)
LEFT JOIN stored.figures f ON (f.run_id, f.cell, f.eval_set, f.metric) = (a.run_id, a.cell, 'test', 'accuracy');

CREATE OR REPLACE VIEW decision_counts AS
SELECT run_id, suite, dataset, model, training, seed, method, series, d.* EXCLUDE (cell)
FROM stored.advised JOIN stored.decisions d USING (cell);

-- Rows are cut into parts by score before any running sum, which is slow over millions of rows. Ties stay together.
CREATE OR REPLACE VIEW roc AS
WITH detecting AS (
    SELECT cell FROM stored.figures WHERE metric = 'auroc' AND cell IN (SELECT cell FROM featured_cells)
), parts AS (
    SELECT cell, part, count(*) FILTER (in_scope) AS kept, count(*) FILTER (NOT in_scope) AS let_in
    FROM (SELECT cell, eval_set = 'test' AS in_scope,
                 ceil(100 * cume_dist() OVER (PARTITION BY cell ORDER BY score DESC)) AS part
          FROM stored.predictions WHERE eval_set IN ('test', 'out_of_scope') AND cell IN (FROM detecting))
    GROUP BY ALL
)
SELECT suite, dataset, model, method, series, sum(let_in) OVER above / sum(let_in) OVER whole AS false_positive_rate,
       sum(kept) OVER above / sum(kept) OVER whole AS true_positive_rate
FROM featured_cells JOIN parts USING (cell)
WINDOW whole AS (PARTITION BY suite, dataset, model, series), above AS (whole ORDER BY part);

CREATE OR REPLACE VIEW risk_coverage AS
WITH parts AS (
    SELECT cell, eval_set, part, count(*) AS n, count(*) FILTER (NOT correct) AS wrong
    FROM (SELECT cell, eval_set, correct,
                 ceil(25 * cume_dist() OVER (PARTITION BY cell, eval_set ORDER BY score DESC)) AS part
          FROM stored.predictions WHERE eval_set <> 'out_of_scope' AND cell IN (SELECT cell FROM featured_cells))
    GROUP BY ALL
)
SELECT suite, dataset, model, method, series, eval_set, sum(n) OVER above / sum(n) OVER whole AS coverage,
       sum(wrong) OVER above / sum(n) OVER above AS risk
FROM featured_cells JOIN parts USING (cell)
WINDOW whole AS (PARTITION BY suite, dataset, model, series, eval_set), above AS (whole ORDER BY part);

-- The same for traffic: the in-scope and the out-of-scope test rows, weighted to the suite's `oos_rate`.
CREATE OR REPLACE VIEW traffic_risk_coverage AS
WITH mixed AS (
    SELECT DISTINCT c.suite, dataset, model, method, series, cell, (r.settings ->> 'oos_rate')::DOUBLE AS rate
    FROM featured_cells c JOIN stored.figures f USING (run_id, cell) JOIN runs r USING (run_id)
    WHERE f.eval_set = 'traffic'
), parts AS (
    SELECT cell, part, outside, count(*) AS n, count(*) FILTER (NOT correct) AS wrong
    FROM (SELECT cell, eval_set = 'out_of_scope' AS outside, correct,
                 ceil(25 * cume_dist() OVER (PARTITION BY cell ORDER BY score DESC)) AS part
          FROM stored.predictions WHERE eval_set IN ('test', 'out_of_scope') AND cell IN (SELECT cell FROM mixed))
    GROUP BY ALL
), weighted AS (
    SELECT *, coalesce(if(outside, rate, 1 - rate) / sum(n) OVER side, 1) AS weight FROM mixed JOIN parts USING (cell)
    WINDOW side AS (PARTITION BY suite, dataset, model, series, outside)
)
SELECT suite, dataset, model, method, series, 'traffic' AS eval_set,
       sum(sum(weight * n)) OVER above / sum(sum(weight * n)) OVER whole AS coverage,
       sum(sum(weight * wrong)) OVER above / sum(sum(weight * n)) OVER above AS risk
FROM weighted WHERE weight > 0 GROUP BY suite, dataset, model, method, series, part
WINDOW whole AS (PARTITION BY suite, dataset, model, series), above AS (whole ORDER BY part);

-- Every method over the same groups of rows, from the nearest twelfth to the furthest.
CREATE OR REPLACE VIEW confidence_by_distance AS
WITH ruler AS (
    SELECT suite, dataset, model, training, arg_min(cell, (distance IS DISTINCT FROM 'knn', series)) AS cell
    FROM featured_cells WHERE distance IS NOT NULL OR method = 'dac_plus' GROUP BY ALL
), placed AS (
    SELECT suite, dataset, model, training, eval_set, "row", distance,
           ntile(12) OVER (PARTITION BY suite, dataset, model, training, eval_set ORDER BY distance, "row") AS part
    FROM ruler JOIN stored.predictions USING (cell)
)
SELECT c.suite, c.dataset, c.model, c.training, method, series, p.eval_set, part, count(*) AS n,
       avg(placed.distance) AS distance, avg(confidence) AS confidence, avg(correct::INT) AS accuracy
FROM featured_cells c JOIN stored.predictions p USING (cell)
JOIN placed ON (placed.suite, placed.dataset, placed.model, placed.training) = (c.suite, c.dataset, c.model, c.training)
           AND placed.eval_set = p.eval_set AND placed."row" = p."row"
WHERE confidence IS NOT NULL
GROUP BY ALL;

-- Of each checkpoint: the uncalibrated cell if there is one, the chosen cell, and one that knows the nearest training rows.
CREATE OR REPLACE VIEW stored.examples AS
WITH with_nearest AS (SELECT DISTINCT cell FROM stored.predictions WHERE "row" = 0 AND nearest IS NOT NULL)
SELECT run_id, suite, dataset, model, training, seed, split_seed, arg_min(cell, (method <> 'uncalibrated', series)) AS cell,
       arg_min({'cell': cell, 'series': series}, (chosen IS NOT true, method <> 'uncalibrated', series)) AS choice,
       min(cell) FILTER (cell IN (FROM with_nearest)) AS nearest_cell,
       bool_or((run_id, dataset, model) NOT IN (SELECT (run_id, dataset, model) FROM stored.advised)
               OR (run_id, dataset, model, training) IN (SELECT (run_id, dataset, model, training) FROM stored.advised)) AS advised
FROM featured_cells GROUP BY ALL;

-- For a cell that would be shipped, only the rows that did not fit it, with the export's own confidence and decision.
CREATE OR REPLACE VIEW stored.decided AS
SELECT p.* REPLACE (coalesce(s.confidence, traffic_confidence) AS traffic_confidence), accepted
FROM stored.predictions p LEFT JOIN stored.shipped s USING (cell, eval_set, "row")
WHERE accepted IS NOT NULL OR cell NOT IN (SELECT DISTINCT cell FROM stored.shipped);

CREATE OR REPLACE VIEW mistakes AS
WITH examples AS MATERIALIZED (
    SELECT * EXCLUDE (cell, choice), choice.cell AS cell, choice.series AS series FROM stored.examples
), worst AS MATERIALIZED (
    SELECT * FROM examples JOIN (
        SELECT cell, eval_set, "row", label, predicted, traffic_confidence AS confidence, accepted FROM stored.decided
        WHERE NOT correct AND traffic_confidence IS NOT NULL AND cell IN (SELECT cell FROM examples)
        QUALIFY row_number() OVER (PARTITION BY cell, eval_set ORDER BY accepted DESC, traffic_confidence DESC, "row") <= 50
    ) USING (cell)
), neighbours AS (
    SELECT cell AS nearest_cell, eval_set, "row", nearest FROM stored.predictions p
    SEMI JOIN worst w ON p.cell = w.nearest_cell AND p.eval_set = w.eval_set AND p."row" = w."row"
), located AS MATERIALIZED (
    SELECT w.*, nearest,
           max(s.fingerprint) FILTER (s.row_set = w.eval_set) AS own_rows,
           CASE WHEN bool_or(s.row_set = w.eval_set AND s.noise IS NOT NULL)
                THEN max(s.fingerprint) FILTER (s.row_set = 'test') END AS clean_rows,
           max(s.fingerprint) FILTER (s.row_set = 'train') AS train_rows
    FROM worst w JOIN stored.row_sets s USING (run_id, dataset, model, training, seed)
    LEFT JOIN neighbours USING (nearest_cell, eval_set, "row")
    WHERE coalesce(s.split_seed = w.split_seed, true)
    GROUP BY ALL
), wanted AS (
    SELECT unnest([own_rows, clean_rows, train_rows, train_rows]) AS fingerprint,
           unnest(["row", "row", nearest[1], nearest[2]]) AS "row"
    FROM located
), whole_texts AS MATERIALIZED (
    SELECT fingerprint, "row", concat_ws(' | ', text, text_pair) AS text, label
    FROM stored.texts SEMI JOIN wanted USING (fingerprint, "row")
), named AS (
    SELECT run_id, dataset, model, training, any_value(from_json(classes, '{"names": ["TEXT"], "column_of": ["INT"]}')) AS classes
    FROM stored.checkpoints c SEMI JOIN (
        SELECT run_id, dataset, model, training, seed, split_seed AS split FROM examples) e
      ON (c.run_id, c.dataset, c.model, c.training, c.seed) = (e.run_id, e.dataset, e.model, e.training, e.seed)
     AND coalesce(c.split_seed = split, true)
    GROUP BY ALL
)
SELECT suite, dataset, model, training, series, eval_set, l."row", confidence, l.label, predicted, own.text,
       clean.text AS clean_text, first.text AS nearest_text, second.text AS second_nearest_text,
       classes.names[classes.column_of[first.label + 1] + 1] AS nearest_label,
       classes.names[classes.column_of[second.label + 1] + 1] AS second_nearest_label, accepted, advised
FROM located l LEFT JOIN named USING (run_id, dataset, model, training)
LEFT JOIN whole_texts own ON own.fingerprint = own_rows AND own."row" = l."row"
LEFT JOIN whole_texts clean ON clean.fingerprint = clean_rows AND clean."row" = l."row"
LEFT JOIN whole_texts first ON first.fingerprint = train_rows AND first."row" = nearest[1]
LEFT JOIN whole_texts second ON second.fingerprint = train_rows AND second."row" = nearest[2];

CREATE OR REPLACE VIEW class_errors AS
SELECT suite, dataset, model, training, eval_set, label, count(*) AS n, avg(correct::INT) AS accuracy,
       avg(confidence) AS confidence, mode(predicted ORDER BY predicted) FILTER (NOT correct) AS mistaken_for
FROM stored.examples JOIN stored.predictions USING (cell) WHERE label IS NOT NULL
GROUP BY ALL;

CREATE OR REPLACE VIEW confusions AS
SELECT suite, dataset, model, training, eval_set, label, predicted, correct, count(*) AS n, avg(confidence) AS confidence
FROM stored.examples JOIN stored.predictions USING (cell) WHERE label IS NOT NULL
GROUP BY ALL;

-- By the intent that was answered, since that is the action taken. Rows are weighted to the traffic.
CREATE OR REPLACE VIEW intent_decisions AS
WITH shown AS (  -- The stated error's certificate, or else the lowest error that is certified.
    FROM stored.certificates WHERE cell IN (SELECT cell FROM featured_cells)
    QUALIFY row_number() OVER (PARTITION BY cell ORDER BY certified DESC, max_error) = 1
), bounded AS (
    SELECT cell, unnest(intents) AS own FROM shown
), answers AS (
    SELECT c.suite, c.dataset, c.model, c.training, c.method, c.series, p.predicted AS intent, p.correct,
           CASE WHEN t.certified OR is_stated THEN t.max_error END AS overall_error, own.max_error AS own_error,
           own.labels_needed AS own_labels, CASE WHEN own IS NULL THEN t.accept_at ELSE own.accept_at END AS threshold,
           CASE WHEN t.certified THEN coalesce(p.accepted, p.traffic_confidence >= threshold AND p.unreadable IS NOT true, false) END AS is_accepted,
           coalesce(CASE WHEN t.oos_rate = t.observed_oos_rate THEN NULL WHEN p.label IS NULL THEN t.oos_rate ELSE 1 - t.oos_rate END
                    / count(*) OVER (PARTITION BY c.suite, c.dataset, c.model, c.series, p.eval_set), 1) AS weight
    FROM featured_cells c JOIN stored.decided p USING (cell)
    LEFT JOIN shown t ON t.cell = c.cell LEFT JOIN bounded b ON b.cell = c.cell AND own.label = p.predicted
    WHERE p.eval_set IN ('test', 'out_of_scope') AND p.traffic_confidence IS NOT NULL
), shares AS (
    SELECT suite, dataset, model, training, method, series, intent, overall_error, own_error, threshold, own_labels, count(*) AS n,
           count(*) FILTER (NOT correct) AS n_wrong, sum(is_accepted::INT)::BIGINT AS n_accepted,
           sum(is_accepted::INT * (NOT correct)::INT)::BIGINT AS n_accepted_wrong,
           sum(weight * (NOT correct)::INT) / nullif(sum(weight), 0) AS error,
           sum(weight * is_accepted::INT) / nullif(sum(weight), 0) AS accepted,
           sum(weight * (is_accepted AND NOT correct)::INT) / nullif(sum(weight * is_accepted::INT), 0) AS accepted_error,
           -- Kish's effective numbers of rows.
           sum(weight) ** 2 / nullif(sum(weight ** 2), 0) AS size,
           sum(weight * is_accepted::INT) ** 2 / nullif(sum(weight ** 2 * is_accepted::INT), 0) AS size_accepted
    FROM answers GROUP BY ALL
), wilson AS (
    SELECT *, [[CASE WHEN f[1] IS NOT NULL THEN least(1, greatest(0,
                    (f[1] + z * z / (2 * f[2]) + z * sqrt(greatest(f[1] * (1 - f[1]), 0) / f[2] + (z / (2 * f[2])) ** 2)) / (1 + z * z / f[2]))) END
                FOR z IN [-1.96, 1.96]::DOUBLE[]]
               FOR f IN [[error, size], [accepted, size], [accepted_error, size_accepted]]] AS ends
    FROM shares
)
SELECT suite, dataset, model, training, method, series, intent, n, error, accepted, accepted_error,
       ends[1][1] AS error_low, ends[1][2] AS error_high, ends[2][1] AS accepted_low, ends[2][2] AS accepted_high,
       ends[3][1] AS accepted_error_low, ends[3][2] AS accepted_error_high,
       overall_error AS max_error, own_error AS max_error_of_intent, threshold AS accept_at, own_labels AS labels_needed,
       n_wrong, n_accepted, n_accepted_wrong
FROM wilson;
