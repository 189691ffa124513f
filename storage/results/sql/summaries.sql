-- Figures brought together over seeds and evaluation sets.

-- Every run's figures, with what it takes to compare them. The lower `sign * value` is the better.
-- A metric `is_added` if the suite's `metrics` named it.
CREATE OR REPLACE VIEW stored.scores AS
SELECT * EXCLUDE (higher_is_better, metric_code),
       if(coalesce(higher_is_better, metric IN ('accuracy', 'auroc', 'prauc', 'prauc_ood')), -1, 1) AS sign,
       metric NOT IN ('accuracy', 'ece', 'ece_mass', 'ece_smooth', 'brier_top', 'nll', 'brier', 'aurc', 'auroc', 'prauc',
                      'fpr95', 'prauc_ood', 'fpr95_ood') AS is_added
FROM (SELECT * EXCLUDE (settings, parameters) FROM cell_history) JOIN stored.figures USING (run_id, cell) JOIN (
    SELECT run_id, (json_array_length(settings, 'seeds') * greatest(json_array_length(settings, 'split_seed'), 1))::BIGINT
        AS seeds_planned
    FROM main.runs) USING (run_id);

CREATE OR REPLACE VIEW stored.current_scores AS
FROM stored.scores WHERE run_id IN (SELECT run_id FROM latest_runs);

CREATE OR REPLACE VIEW over_seeds AS
SELECT suite, dataset, model, training, method, distance, ood_source, ood_size, eval_set, noise, noise_level, metric,
       count(*) AS seeds, avg(value) AS mean, stddev_samp(value) AS spread, ablation, series, seeds_planned,
       training_family, method_family, distance_family, swept /* settings */
FROM stored.current_scores
GROUP BY ALL;

-- `headline` is the column of a run's table that a figure goes into.
CREATE OR REPLACE VIEW stored.headlines AS
SELECT *, CASE WHEN metric IN ('auroc', 'fpr95') OR (eval_set = 'test' AND metric IN ('accuracy', 'ece')) THEN metric
               WHEN eval_set = 'test' AND is_added THEN 'test_' || metric
               WHEN eval_set = 'traffic' AND metric IN ('ece', 'brier') THEN 'traffic_' || metric
               WHEN eval_set = 'noise_mean' AND metric = 'ece' THEN 'noise_ece'
               WHEN noise IS NULL AND metric = 'ece' THEN 'shift_ece' END AS headline
FROM stored.scores WHERE NOT ablation;

CREATE OR REPLACE VIEW summary AS
SELECT run_id, suite, started_at, dataset, model, training, method, distance, ood_source, ood_size, series,
       count(DISTINCT (seed, split_seed)) AS seeds,
       avg(value) FILTER (headline = 'accuracy') AS accuracy,
       avg(value) FILTER (headline = 'ece') AS ece,
       avg(value) FILTER (headline = 'noise_ece') AS noise_ece,
       avg(value) FILTER (headline = 'shift_ece') AS shift_ece,
       avg(value) FILTER (headline = 'traffic_ece') AS traffic_ece,
       avg(value) FILTER (headline = 'auroc') AS auroc,
       avg(value) FILTER (headline = 'fpr95') AS fpr95,
       avg(value) FILTER (headline = 'traffic_brier') AS traffic_brier,
       coalesce(arg_min(chosen, (seed, split_seed)), false) AS chosen,
       arg_min(validation_brier, (seed, split_seed)) AS validation_brier, seeds_planned
FROM stored.headlines
GROUP BY ALL;
