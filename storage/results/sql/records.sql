-- The tables with their dimensions spelt out. docs/sql.md describes every view and column.

-- Times are stored in UTC without a zone. The views give them theirs, so that they compare with `now()` anywhere.
CREATE OR REPLACE VIEW runs AS
SELECT run_id, suite, status, started_at AT TIME ZONE 'UTC' AS started_at,
       CASE WHEN status <> 'running' THEN recorded_at AT TIME ZONE 'UTC' END AS finished_at,
       code_version, libraries, device, prefect_flow_run, settings
FROM stored.runs
QUALIFY row_number() OVER (PARTITION BY run_id ORDER BY status <> 'running' DESC, recorded_at DESC) = 1;

-- `series` is the method with whatever tells the cell from its siblings. A family is a label without its swept settings.
-- The best setting is chosen within each repeat, since one split's validation rows are another's test rows.
CREATE OR REPLACE VIEW cell_history AS
WITH filled AS (
    SELECT run_id, r.suite, r.started_at, c.* EXCLUDE (run_id) REPLACE (
        coalesce(c.split_seed, try_cast(r.settings ->> 'split_seed' AS BIGINT), 0) AS split_seed,
        coalesce(swept, '{}') AS swept, coalesce(training_family, training) AS training_family,
        coalesce(method_family, method) AS method_family, coalesce(distance_family, distance) AS distance_family,
        -- A source's largest sample takes whatever rows a split has, and is still the same cell in each split.
        if(ood_size = max(ood_size) OVER of_split, max(ood_size) OVER of_splits, ood_size) AS ood_size),
        coalesce(validation_brier + coalesce(validation_error, 0), 1 - validation_auroc) AS choice_loss
    FROM stored.cells c JOIN runs r USING (run_id)
    WINDOW of_splits AS (PARTITION BY run_id, dataset, model, training, method, distance, ood_source),
           of_split AS (PARTITION BY run_id, dataset, model, training, method, distance, ood_source, c.split_seed)
)
SELECT * EXCLUDE (variant), method || coalesce(' (' || nullif(variant, '') || ')', '') AS series
FROM (
    SELECT *, concat_ws(', ',
        CASE WHEN training NOT IN ('standard', 'as_is') THEN training END,
        CASE WHEN ablation OR min(distance) OVER siblings <> max(distance) OVER siblings THEN distance END,
        CASE WHEN ablation OR min(ood_source) OVER siblings <> max(ood_source) OVER siblings THEN ood_source END,
        CASE WHEN ablation OR min(ood_size) OVER of_source <> max(ood_size) OVER of_source THEN ood_size END) AS variant,
        CASE WHEN ablation THEN false WHEN count(*) OVER rivals = 1 THEN true
             WHEN count(choice_loss) OVER rivals > 0 THEN row_number() OVER (
                 rivals ORDER BY choice_loss NULLS LAST, chosen DESC NULLS LAST, training, method, distance) = 1 END AS best_setting
    FROM filled
    WINDOW siblings AS (PARTITION BY run_id, dataset, model, training, method, ablation),
           of_source AS (PARTITION BY run_id, dataset, model, training, method, ablation, ood_source),
           rivals AS (PARTITION BY run_id, dataset, model, seed, split_seed, training_family, method_family,
                                   distance_family, ood_source, ood_size, ablation));

CREATE OR REPLACE VIEW latest_runs AS
SELECT * FROM runs WHERE run_id IN (SELECT arg_max(run_id, started_at) FROM cell_history GROUP BY suite);

-- Nothing that a suite has dropped lingers beside its current checkpoints and settings.
CREATE OR REPLACE VIEW cells AS
SELECT * FROM cell_history WHERE run_id IN (SELECT run_id FROM latest_runs);

CREATE OR REPLACE VIEW choices AS
SELECT run_id, suite, dataset, model, training, seed, method, distance, ood_source, ood_size,
       validation_brier, chosen, clearly_behind, series, cell, split_seed, best_setting
FROM cells WHERE validation_brier IS NOT NULL;

CREATE OR REPLACE VIEW history AS
SELECT run_id, suite, started_at, dataset, model, training, seed, method, distance, ood_source, ood_size,
       eval_set, noise, noise_level, n, metric, value, low, high, floor, ablation, series, cell,
       split_seed, training_family, method_family, distance_family, best_setting, swept
FROM cell_history JOIN stored.figures USING (run_id, cell);

-- database.py puts a typed column for each swept setting in the place of the comment.
CREATE OR REPLACE VIEW results AS
SELECT run_id, suite, started_at, dataset, model, training, seed, method, distance, ood_source, ood_size,
       eval_set, noise, noise_level, n, metric, value, low, high, floor, ablation, series, cell,
       split_seed, training_family, method_family, distance_family, best_setting, swept /* settings */
FROM cells JOIN stored.figures USING (run_id, cell);

-- A source's largest sample takes whatever rows there are, so it is the same cell when more rows arrive, or the first.
-- A figure is subtracted only from one with the same `definition`.
CREATE OR REPLACE VIEW changes AS
WITH defined AS (
    SELECT run_id, cell, eval_set, metric, value, concat_ws(', ', metric_code,
               if(metric IN ('ece', 'ece_mass', 'classwise_ece'), settings ->> 'ece_bins', NULL),
               if(eval_set = 'traffic', settings ->> 'oos_rate', NULL),
               if(noise IS NOT NULL OR eval_set = 'noise_mean', settings ->> 'noise_max_words', NULL),
               if(eval_set = 'noise_mean', noises, NULL)) AS definition
    FROM stored.figures JOIN runs USING (run_id) LEFT JOIN (
        SELECT run_id, cell, string_agg(DISTINCT eval_set ORDER BY eval_set) AS noises
        FROM stored.figures WHERE noise IS NOT NULL GROUP BY ALL) USING (run_id, cell)
), sized AS (
    SELECT *, coalesce(ood_source, 'own') AS source, nullif(ood_size, max(ood_size) OVER (
        PARTITION BY run_id, dataset, model, training, method, distance, ood_source)) AS size
    FROM cell_history JOIN defined USING (run_id, cell)
), compared AS (
    SELECT run_id, lag(run_id) OVER w AS previous_run_id,
           suite, dataset, model, training, seed, method, distance, ood_source, ood_size, eval_set, metric,
           value, lag(value) OVER w AS previous_value, value - lag(value) OVER w AS change, split_seed
    FROM sized
    WINDOW w AS (
        PARTITION BY suite, dataset, model, training, seed, split_seed, method, distance, source, size, eval_set, metric,
                     definition
        ORDER BY started_at, run_id)
)
SELECT * FROM compared WHERE run_id IN (SELECT run_id FROM latest_runs);

CREATE OR REPLACE VIEW checkpoints AS
SELECT run_id, r.suite, c.* EXCLUDE (run_id) FROM stored.checkpoints c JOIN runs r USING (run_id);

CREATE OR REPLACE VIEW row_sets AS
SELECT run_id, r.suite, s.* EXCLUDE (run_id) FROM stored.row_sets s JOIN runs r USING (run_id);

CREATE OR REPLACE VIEW steps AS
SELECT run_id, r.suite, s.* EXCLUDE (run_id) FROM stored.steps s JOIN runs r USING (run_id);

CREATE OR REPLACE VIEW problems AS
SELECT run_id, r.suite, p.* EXCLUDE (run_id) FROM stored.problems p JOIN runs r USING (run_id);

CREATE OR REPLACE VIEW baselines AS
SELECT run_id, r.suite, accepted_at AT TIME ZONE 'UTC' AS accepted_at FROM stored.baselines JOIN runs r USING (run_id)
QUALIFY row_number() OVER (PARTITION BY suite ORDER BY accepted_at DESC) = 1;

CREATE OR REPLACE VIEW baseline_checks AS
SELECT run_id, r.suite, c.* EXCLUDE (run_id) FROM stored.baseline_checks c JOIN runs r USING (run_id);

CREATE OR REPLACE VIEW failures AS
SELECT * EXCLUDE (kind) FROM problems WHERE kind = 'failed';

CREATE OR REPLACE VIEW texts AS
SELECT fingerprint, "row", text, text_pair FROM stored.texts;

CREATE OR REPLACE VIEW predictions AS
SELECT c.run_id, c.suite, c.dataset, c.model, c.training, c.seed, c.method, c.distance, c.ood_source, c.ood_size,
       p.eval_set, p."row", t.text, t.text_pair, p.label, p.predicted, p.correct, p.confidence,
       p.traffic_confidence, p.score, p.distance AS distance_value, p.nearest, c.series, c.cell, c.split_seed
FROM cells c
JOIN stored.predictions p USING (cell)
JOIN stored.row_sets s
  ON (s.run_id, s.dataset, s.model, s.training, s.seed) = (c.run_id, c.dataset, c.model, c.training, c.seed)
 AND coalesce(s.split_seed = c.split_seed, true) AND s.row_set = p.eval_set
LEFT JOIN stored.texts t ON t.fingerprint = s.fingerprint AND t."row" = p."row";

CREATE OR REPLACE VIEW reliability AS
SELECT run_id, suite, dataset, model, training, seed, method, distance, ood_source, ood_size, b.* EXCLUDE (cell), series, cell,
       split_seed
FROM cells JOIN stored.bins b USING (cell);

CREATE OR REPLACE VIEW phi_curves AS
SELECT run_id, suite, dataset, model, training, seed, method, distance, ood_source, ood_size, k.* EXCLUDE (cell), series, cell,
       split_seed
FROM cells JOIN stored.curves k USING (cell);

CREATE OR REPLACE VIEW thresholds AS
SELECT run_id, suite, dataset, model, training, seed, method, distance, ood_source, ood_size, t.* EXCLUDE (cell, is_stated), series, cell,
       split_seed
FROM cells JOIN stored.certificates t USING (cell) WHERE is_stated;

-- Each suite's latest run, for its lowest seed and split.
CREATE OR REPLACE VIEW featured_cells AS
SELECT * FROM cells WHERE NOT ablation
QUALIFY rank() OVER (PARTITION BY run_id, dataset, model, training ORDER BY split_seed, seed) = 1;

-- The method to use. Each way of training chooses its own, so this is the best of those on validation rows.
CREATE OR REPLACE VIEW stored.advised_history AS
FROM (FROM cell_history WHERE NOT ablation
      QUALIFY rank() OVER (PARTITION BY run_id, dataset, model, training ORDER BY split_seed, seed) = 1)
WHERE chosen QUALIFY row_number() OVER (PARTITION BY run_id, dataset, model ORDER BY choice_loss, series) = 1;

CREATE OR REPLACE VIEW stored.advised AS
FROM stored.advised_history WHERE run_id IN (SELECT run_id FROM latest_runs);

-- The chosen method of each combination that has a costly member, for each share of `ask`.
CREATE OR REPLACE VIEW stored.asking AS
SELECT f.*, c.settings ->> 'costly' AS member, (c.settings ->> 'ask')::DOUBLE AS ask, (c.settings ->> 'asked')::DOUBLE AS asked
FROM featured_cells f JOIN stored.checkpoints c USING (run_id, dataset, model, training, seed, split_seed)
WHERE chosen AND (c.settings ->> 'costly') IS NOT NULL;
