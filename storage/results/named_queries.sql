-- latest: The main figures of each suite's latest run
SELECT suite, dataset, model, series, accuracy, ece, noise_ece, shift_ece, traffic_ece, traffic_brier, auroc, fpr95, chosen,
       validation_brier
FROM summary WHERE run_id IN (SELECT run_id FROM latest_runs) ORDER BY ALL;

-- choice: The method that each run chose, on validation rows
SELECT suite, dataset, model, training, seed, series, validation_brier FROM choices WHERE chosen ORDER BY ALL;

-- winners: The methods that are best on test rows, or tied with the best. Brier scores are top-label
SELECT suite, dataset, model, eval_set, if(metric = 'brier', 'brier_top', metric) AS metric, series, value, low, high, rank
FROM leaderboard l
WHERE rank <> 'behind' AND (l.metric IN ('ece', 'brier_top', 'auroc') OR (eval_set, l.metric) = ('traffic', 'brier'))
  AND NOT regexp_matches(eval_set, '-\d+$') ORDER BY ALL;

-- main-table: Methods by datasets, on clean test rows and on traffic, with their average ranks
PIVOT (SELECT suite, model, eval_set, metric, series, average_rank, verdict, dataset, mean FROM main_table
       WHERE (eval_set IN ('test', 'traffic') AND metric NOT IN ('ece_mass', 'ece_smooth')) OR metric = 'auroc')
ON dataset USING any_value(mean) ORDER BY suite, model, eval_set, metric, average_rank, series;

-- noise: ECE at each level of each noise
SELECT suite, dataset, model, series, noise, noise_level, mean AS ece, spread FROM noise_curves
WHERE metric = 'ece' AND NOT ablation ORDER BY ALL;

-- edit-rates: How much each noise really changed
SELECT DISTINCT suite, dataset, noise, noise_level, texts_changed, word_edit_rate, character_edit_rate FROM row_sets
WHERE noise IS NOT NULL AND row_set NOT LIKE 'calibration/%' AND run_id IN (SELECT run_id FROM latest_runs) ORDER BY ALL;

-- mistakes: The latest run's most confident mistakes that its certified decision accepts, on texts without added noise
SELECT suite, dataset, series, eval_set, confidence, text, label, predicted, model, accepted FROM mistakes
WHERE suite = (SELECT arg_max(suite, started_at) FROM latest_runs) AND clean_text IS NULL AND advised AND accepted IS NOT false
ORDER BY accepted DESC, confidence DESC, dataset, model, eval_set, "row" LIMIT 50;

-- worst-classes: The ten least accurate classes of each model, and any that tie with those
SELECT suite, dataset, model, training, label, n, accuracy, mistaken_for FROM class_errors WHERE eval_set = 'test'
WINDOW of_model AS (PARTITION BY suite, dataset, model, training)
QUALIFY if(accuracy < 1, rank() OVER (of_model ORDER BY accuracy), row_number() OVER (of_model ORDER BY accuracy, label)) <= 10
ORDER BY suite, dataset, model, training, accuracy, n DESC, label;

-- thresholds: When to accept, clarify or reject
SELECT suite, dataset, model, series, seed, accept_at, reject_below, test_accepted, test_error, advice
FROM thresholds ORDER BY ALL;

-- intents: The share accepted and the errors of each answered intent, under the chosen method
SELECT suite, dataset, model, series, intent, n, error, error_low, error_high, max_error, accepted, accepted_low, accepted_high,
       accepted_error, accepted_error_low, accepted_error_high FROM intent_decisions
SEMI JOIN (FROM featured_cells WHERE chosen) USING (suite, dataset, model, series) ORDER BY suite, dataset, model, n DESC;

-- slices: The figures of each slice, with those that are clearly past the bound first
SELECT suite, dataset, model, slice_by, slice, n, accuracy, ece, traffic_ece, max_error, accepted, accepted_error,
       accepted_error_low, accepted_error_high, past_bound
FROM slices WHERE featured OR past_bound ORDER BY suite, dataset, model, past_bound DESC, max_error, slice_by, slice_number;

-- fitted: What each method fitted
SELECT suite, dataset, model, series, seed, parameters FROM cells WHERE NOT ablation ORDER BY ALL;

-- changes: The 50 figures that moved most since the suite's previous run
SELECT suite, dataset, model, training, seed, method, ood_source, eval_set, metric, previous_value, value, change
FROM changes WHERE change <> 0 ORDER BY abs(change) DESC LIMIT 50;

-- problems: What failed, was skipped or drew a warning in each suite's last run
SELECT suite, kind, subject, message FROM problems
WHERE run_id IN (SELECT arg_max(run_id, started_at) FROM runs GROUP BY suite) ORDER BY ALL;

-- time: Where each run's time went
SELECT run_id, suite, stage, count(*) AS steps, sum(seconds) AS seconds FROM steps WHERE status = 'done'
GROUP BY ALL ORDER BY run_id, seconds DESC;

-- table2: The paper's Table 2, ECE under content shift, beside ours
SELECT suite, dataset, model, eval_set, method, mean, spread, paper_bert, paper_roberta FROM paper_table2 ORDER BY ALL;

-- table3: The paper's Table 3, detection, beside ours
SELECT suite, dataset, model, metric, method, mean, spread, paper_bert, paper_roberta FROM paper_table3 ORDER BY ALL;
