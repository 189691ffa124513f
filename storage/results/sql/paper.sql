-- Results in the shape of the tables and figures of Gasparin and Detommaso's paper.

CREATE OR REPLACE VIEW published AS
WITH table2(method, plm, qqp, twitterppdb, snli, mnli) AS (VALUES
    ('uncalibrated', 'bert', 5.6, 11.3, 5.0, 13.6), ('uncalibrated', 'roberta', 6.4, 12.4, 4.9, 11.6),
    ('ts', 'bert', 0.8, 7.5, 1.5, 6.2), ('ts', 'roberta', 2.6, 8.7, 1.0, 4.5),
    ('sngp', 'bert', 8.55, 12.8, 4.9, 14.7), ('sngp', 'roberta', 6.4, 12.5, 5.8, 12.7),
    ('dac', 'bert', 2.1, 3.8, 2.7, 2.8), ('dac', 'roberta', 1.6, 4.4, 2.6, 6.6)
), table3(dataset, method, plm, auroc, prauc, fpr95) AS (VALUES
    ('imdb', 'uncalibrated', 'bert', 81.65, 97.56, 62.48), ('imdb', 'uncalibrated', 'roberta', 81.34, 97.49, 55.90),
    ('imdb', 'ts', 'bert', 81.65, 97.56, 62.48), ('imdb', 'ts', 'roberta', 81.34, 97.49, 55.90),
    ('imdb', 'sngp', 'bert', 84.52, 98.18, 35.88), ('imdb', 'sngp', 'roberta', 87.85, 98.55, 34.64),
    ('imdb', 'dac', 'bert', 85.48, 98.18, 46.53), ('imdb', 'dac', 'roberta', 90.18, 98.87, 29.02),
    ('clinc', 'uncalibrated', 'bert', 96.23, 99.00, 13.64), ('clinc', 'uncalibrated', 'roberta', 95.01, 98.42, 24.31),
    ('clinc', 'ts', 'bert', 96.68, 99.10, 12.50), ('clinc', 'ts', 'roberta', 94.34, 98.26, 27.66),
    ('clinc', 'sngp', 'bert', 97.01, 99.14, 13.71), ('clinc', 'sngp', 'roberta', 96.87, 99.16, 13.42),
    ('clinc', 'dac', 'bert', 97.19, 99.30, 11.51), ('clinc', 'dac', 'roberta', 95.01, 98.42, 24.31)
)
SELECT 2 AS paper_table, CASE WHEN rows_of IN ('qqp', 'twitterppdb') THEN 'qqp' ELSE 'snli' END AS dataset,
       plm, method, CASE WHEN rows_of IN ('qqp', 'snli') THEN 'test' ELSE rows_of END AS eval_set,
       'ece' AS metric, printed::DOUBLE / 100 AS value, NULL::VARCHAR AS caveat
FROM table2 UNPIVOT (printed FOR rows_of IN (qqp, twitterppdb, snli, mnli))
UNION ALL
SELECT 3, dataset, plm, method, 'out_of_scope', metric, printed::DOUBLE / 100,
       CASE WHEN (dataset, metric) = ('imdb', 'prauc') THEN 'not possible at this AUROC with the stated sizes'
            WHEN (dataset, metric) = ('clinc', 'fpr95') THEN 'probably takes out-of-domain as positive: compare fpr95_ood'
       END
FROM table3 UNPIVOT (printed FOR metric IN (auroc, prauc, fpr95));

-- The paper counts SNGP as a method; here it is a way of training.
CREATE OR REPLACE VIEW paper_results AS
WITH ours AS (
    SELECT * REPLACE (CASE WHEN training = 'sngp' THEN 'sngp' ELSE method END AS method)
    FROM over_seeds
    WHERE NOT ablation AND (training IN ('standard', 'as_is') OR (training = 'sngp' AND method = 'uncalibrated'))
), theirs AS (
    SELECT dataset, method, eval_set, metric, any_value(caveat) AS caveat,
           max(value) FILTER (plm = 'bert') AS paper_bert, max(value) FILTER (plm = 'roberta') AS paper_roberta
    FROM published GROUP BY ALL
)
SELECT suite, dataset, model, method, distance, ood_source, ood_size, eval_set, noise, noise_level, metric,
       seeds, mean, spread, paper_bert, paper_roberta, caveat, seeds_planned
FROM ours LEFT JOIN theirs USING (dataset, method, eval_set, metric);

CREATE OR REPLACE VIEW paper_table2 AS
SELECT * EXCLUDE (noise, noise_level, caveat) FROM paper_results
WHERE dataset IN ('qqp', 'snli') AND metric = 'ece' AND eval_set IN ('test', 'twitterppdb', 'mnli');

CREATE OR REPLACE VIEW paper_table3 AS
SELECT * EXCLUDE (noise, noise_level) FROM paper_results
WHERE dataset IN ('imdb', 'clinc') AND eval_set = 'out_of_scope';

-- Level 0 is the clean test set.
CREATE OR REPLACE VIEW noise_curves AS
WITH noises AS (SELECT DISTINCT suite, dataset, noise FROM over_seeds WHERE noise IS NOT NULL)
SELECT s.suite, s.dataset, model, training, method, distance, ood_source, ood_size, n.noise,
       coalesce(noise_level, 0) AS noise_level, metric, seeds, mean, spread, ablation, series, seeds_planned
FROM over_seeds s JOIN noises n USING (suite, dataset)
WHERE s.noise = n.noise OR s.eval_set = 'test';

CREATE OR REPLACE VIEW paper_noise AS
SELECT * EXCLUDE (training, ablation, series) REPLACE (CASE WHEN training = 'sngp' THEN 'sngp' ELSE method END AS method)
FROM noise_curves
WHERE metric = 'ece' AND NOT ablation
  AND (training IN ('standard', 'as_is') OR (training = 'sngp' AND method = 'uncalibrated'));

CREATE OR REPLACE VIEW paper_source_sizes AS
SELECT suite, dataset, model, ood_source, ood_size, seeds, mean, spread, method, distance
FROM over_seeds
WHERE (split_part(method, '(', 1), split_part(distance, '(', 1), eval_set, metric) = ('dac', 'knn', 'random-3', 'ece')
  AND training IN ('standard', 'as_is');

CREATE OR REPLACE VIEW paper_sources AS
SELECT suite, dataset, model, ood_source, count(*) AS sizes, avg(mean) AS mean, stddev_samp(mean) AS spread_over_sizes,
       method, distance
FROM paper_source_sizes GROUP BY ALL;

CREATE OR REPLACE VIEW paper_distances AS
SELECT * EXCLUDE (training, ablation, series) FROM noise_curves
WHERE split_part(method, '(', 1) = 'dac' AND metric = 'ece' AND training IN ('standard', 'as_is')
QUALIFY count(DISTINCT distance) OVER (PARTITION BY suite, dataset, model, method, ood_source, ood_size) > 1;
