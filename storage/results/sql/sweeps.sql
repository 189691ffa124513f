-- Each figure against each setting that varies, whether a list in the suite or its `ablations` varied it.
-- A line holds all else equal, and its series names whatever tells it from the method's other lines.
CREATE OR REPLACE VIEW sweeps AS
WITH fitted AS MATERIALIZED (
    SELECT suite, dataset, model, training, method, distance, ood_source, ood_size, swept,
           training_family, method_family, distance_family, count(*) FILTER (best_setting) AS times_best, ablation
    FROM cells GROUP BY ALL
), points AS (
    SELECT *, swept ->> setting AS setting_value, method_family AS m, training_family AS t, distance_family AS d,
           ood_source AS s, ood_size AS z,
           array_to_string([key || '=' || coalesce(swept ->> key, 'null') FOR key IN json_keys(swept) IF key <> setting], ', ') AS others
    FROM (SELECT *, unnest(json_keys(swept)) AS setting FROM fitted)
    UNION ALL BY NAME
    -- Validation rows choose none of these three.
    SELECT * REPLACE (0 AS times_best), if(setting = 'distance', NULL, distance) AS d, method AS m, training AS t,
           if(setting = 'ood_source', NULL, ood_source) AS s, if(setting = 'ood_size', NULL, ood_size) AS z
    FROM (SELECT *, unnest(['distance', 'ood_source', 'ood_size']) AS setting,
                 unnest([distance, ood_source, ood_size::VARCHAR]) AS setting_value FROM fitted)
), on_lines AS (
    -- A value that only ablations vied with was not chosen.
    SELECT * REPLACE (if(count(*) FILTER (NOT ablation) OVER line > 1, times_best, 0) AS times_best)
    FROM points WINDOW line AS (PARTITION BY suite, dataset, model, setting, m, t, d, s, z, others)
    QUALIFY count(*) OVER line > 1 AND (setting <> 'distance' OR min(distance_family) OVER line <> max(distance_family) OVER line)
), named AS (
    SELECT *, m || coalesce(' (' || nullif(concat_ws(', ',
               if(count(DISTINCT t) OVER siblings > 1 AND t NOT IN ('standard', 'as_is'), t, NULL),
               if(count(DISTINCT d) OVER siblings > 1, d, NULL), if(count(DISTINCT s) OVER siblings > 1, s, NULL),
               if(count(DISTINCT z) OVER siblings > 1, z, NULL),
               if(count(DISTINCT others) OVER siblings > 1, nullif(others, ''), NULL)), '') || ')', '') AS line,
           dense_rank() OVER (PARTITION BY suite, dataset, model, setting
                              ORDER BY try_cast(setting_value AS DOUBLE), setting_value) AS position
    FROM on_lines WINDOW siblings AS (PARTITION BY suite, dataset, model, setting, m)
)
SELECT o.suite, o.dataset, o.model, n.setting, coalesce(n.setting_value, 'null') AS setting_value, n.position, n.line AS series,
       n.method_family AS method, eval_set, noise, noise_level, metric, seeds, seeds_planned, mean, spread, n.times_best
FROM named n JOIN over_seeds o
  ON (n.suite, n.dataset, n.model, n.training, n.method) = (o.suite, o.dataset, o.model, o.training, o.method)
 AND n.distance IS NOT DISTINCT FROM o.distance AND n.ood_source IS NOT DISTINCT FROM o.ood_source
 AND n.ood_size IS NOT DISTINCT FROM o.ood_size;
