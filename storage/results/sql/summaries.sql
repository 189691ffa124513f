-- Figures brought together over seeds and evaluation sets.

CREATE OR REPLACE VIEW over_seeds AS
SELECT suite, dataset, model, training, method, distance, ood_source, ood_size, eval_set, noise, noise_level, metric,
       count(*) AS seeds, avg(value) AS mean, stddev_samp(value) AS spread, bool_and(ablation) AS ablation,
       arg_max(series, started_at) AS series
FROM results
GROUP BY ALL;

-- `headline` is the column of `summary` that a figure goes into.
CREATE OR REPLACE VIEW stored.headlines AS
SELECT *, CASE WHEN metric IN ('auroc', 'fpr95') OR (eval_set = 'test' AND metric IN ('accuracy', 'ece')) THEN metric
               WHEN eval_set = 'traffic' AND metric IN ('ece', 'brier') THEN 'traffic_' || metric
               WHEN eval_set = 'noise_mean' AND metric = 'ece' THEN 'noise_ece'
               WHEN noise IS NULL AND metric = 'ece' THEN 'shift_ece' END AS headline
FROM cell_history JOIN stored.figures USING (run_id, cell) WHERE NOT ablation;

CREATE OR REPLACE VIEW summary AS
SELECT run_id, suite, started_at, dataset, model, training, method, distance, ood_source, ood_size, series,
       count(DISTINCT seed) AS seeds,
       avg(value) FILTER (headline = 'accuracy') AS accuracy,
       avg(value) FILTER (headline = 'ece') AS ece,
       avg(value) FILTER (headline = 'noise_ece') AS noise_ece,
       avg(value) FILTER (headline = 'shift_ece') AS shift_ece,
       avg(value) FILTER (headline = 'traffic_ece') AS traffic_ece,
       avg(value) FILTER (headline = 'auroc') AS auroc,
       avg(value) FILTER (headline = 'fpr95') AS fpr95,
       avg(value) FILTER (headline = 'traffic_brier') AS traffic_brier,
       coalesce(arg_min(chosen, seed), false) AS chosen, arg_min(validation_brier, seed) AS validation_brier
FROM stored.headlines
GROUP BY ALL;

-- The methods of each suite's latest run, against the best one. All of them share their bootstrap
-- resamples, so the difference is paired; where its interval reaches zero, they tie.
CREATE OR REPLACE VIEW leaderboard AS
WITH latest AS (
    SELECT * FROM history
    WHERE NOT ablation AND run_id IN (SELECT run_id FROM latest_runs)
), entries AS (
    SELECT run_id, suite, dataset, model, training, method, distance, ood_source, ood_size, series, eval_set, metric,
           any_value(n) AS n, count(*) AS seeds, avg(value) AS value, avg(floor) AS floor, list(cell ORDER BY seed) AS cells,
           CASE WHEN metric IN ('accuracy', 'auroc', 'prauc', 'prauc_ood') THEN -1 ELSE 1 END AS sign
    FROM latest GROUP BY ALL
), averaged AS (
    SELECT e.* EXCLUDE (cells, cell), list(d.draws) AS of_seeds
    FROM (SELECT *, unnest(cells) AS cell FROM entries) e JOIN stored.draws d USING (cell, eval_set, metric)
    GROUP BY ALL
), drawn AS (
    SELECT * EXCLUDE (of_seeds),
           CASE WHEN seeds = 1 THEN of_seeds[1]
                ELSE [list_avg([one[i] FOR one IN of_seeds])::FLOAT FOR i IN range(1, len(of_seeds[1]) + 1)] END AS draws
    FROM averaged
), paired AS (
    SELECT *, sign * (value - first_value(value) OVER best) AS behind_by, first_value(draws) OVER best AS best_draws
    FROM drawn
    WINDOW best AS (PARTITION BY suite, dataset, model, eval_set, metric ORDER BY sign * value, training, method)
), drifted AS (
    -- An ECE's draws drift upwards from it. This is `biased_interval` of metrics/_bootstrap.py.
    SELECT * EXCLUDE (sign, draws, best_draws),
           [sign * (pair[1] - pair[2]) FOR pair IN list_zip(draws, best_draws)] AS gaps,
           list_aggregate(draws, 'quantile_cont', [0.025, 0.975]) AS own,
           list_aggregate(gaps, 'quantile_cont', [0.025, 0.975]) AS gap,
           CASE WHEN floor IS NULL THEN 0 ELSE list_avg(draws) - value END AS drift,
           CASE WHEN floor IS NULL THEN 0 ELSE list_avg(gaps) - behind_by END AS gap_drift
    FROM paired
), bounded AS (
    SELECT * EXCLUDE (gaps, own, gap, drift, gap_drift, floor, behind_by),
           greatest(own[1] - drift - 3 * greatest(drift, 0), 0)::DOUBLE AS low,
           (own[2] - drift - 3 * least(drift, 0))::DOUBLE AS high, floor, behind_by,
           (gap[1] - gap_drift - 3 * greatest(gap_drift, 0))::DOUBLE AS behind_low,
           (gap[2] - gap_drift - 3 * least(gap_drift, 0))::DOUBLE AS behind_high
    FROM drifted
)
SELECT *, CASE WHEN behind_low > 1e-6 THEN 'behind'
               WHEN count(*) FILTER (behind_low <= 1e-6) OVER (PARTITION BY suite, dataset, model, eval_set, metric) > 1
               THEN 'tie' ELSE 'best' END AS rank
FROM bounded;
