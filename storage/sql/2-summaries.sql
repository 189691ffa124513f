-- Figures brought together over seeds and evaluation sets.

CREATE OR REPLACE VIEW over_seeds AS
SELECT suite, dataset, model, training, method, distance, ood_source, ood_size, eval_set, noise, noise_level, metric,
       count(*) AS seeds, avg(value) AS mean, stddev_samp(value) AS spread, bool_and(ablation) AS ablation
FROM results
GROUP BY ALL;

CREATE OR REPLACE VIEW summary AS
SELECT run_id, suite, dataset, model, training, method, distance, ood_source, ood_size,
       count(DISTINCT seed) AS seeds,
       avg(value) FILTER (eval_set = 'test' AND metric = 'accuracy') AS accuracy,
       avg(value) FILTER (eval_set = 'test' AND metric = 'ece') AS ece,
       avg(value) FILTER (eval_set = 'noise_mean' AND metric = 'ece') AS noise_ece,
       avg(value) FILTER (noise IS NULL AND eval_set NOT IN ('test', 'noise_mean', 'traffic') AND metric = 'ece') AS shift_ece,
       avg(value) FILTER (eval_set = 'traffic' AND metric = 'ece') AS traffic_ece,
       avg(value) FILTER (metric = 'auroc') AS auroc,
       avg(value) FILTER (metric = 'fpr95') AS fpr95
FROM history
WHERE NOT ablation
GROUP BY ALL;
