-- Methods against each other: over seeds in `leaderboard`, and over datasets in `main_table`.
-- A "seed" is a pair of seed and split seed. Rivals are compared on the seeds that all of them have.

-- All methods share their bootstrap resamples, so the gap to the best is paired. Its interval joins the chance of the
-- test rows with that of the seeds, and where it reaches zero they tie. The draws pass through a cell at a time, and
-- only the best's are kept in memory.
CREATE OR REPLACE VIEW leaderboard AS
WITH counted AS (
    SELECT *, count(*) OVER (PARTITION BY board, seed, split_seed) = count(DISTINCT series) OVER (PARTITION BY board) AS is_shared
    FROM (SELECT *, dense_rank() OVER (ORDER BY suite, dataset, model, eval_set, metric) AS board
          FROM stored.current_scores WHERE NOT ablation)
), compared AS (
    SELECT *, avg(value) OVER (PARTITION BY board, series) AS mean
    FROM (FROM counted QUALIFY is_shared = bool_or(is_shared) OVER (PARTITION BY board))
), paired AS MATERIALIZED (
    SELECT *, if(is_shared, sign * (value - first_value(value) OVER best), NULL) AS gap, first_value(cell) OVER best AS best_cell
    FROM compared
    WINDOW best AS (PARTITION BY board, seed, split_seed ORDER BY round(sign * mean, 12), training, method, series)
), best_draws AS (
    SELECT cell AS best_cell, eval_set, metric, draws AS theirs FROM stored.draws
    WHERE (cell, eval_set, metric) IN (SELECT (best_cell, eval_set, metric) FROM paired)
), gap_draws AS (
    -- With inner joins, DuckDB would build its hash table of all the draws.
    SELECT cell, best_cell, eval_set, metric, gap, floor, [sign * (pair[1] - pair[2]) FOR pair IN list_zip(draws, theirs)] AS gaps
    FROM stored.draws
    LEFT JOIN (SELECT DISTINCT cell, best_cell, eval_set, metric, sign, gap, floor FROM paired WHERE is_shared) USING (cell, eval_set, metric)
    LEFT JOIN best_draws USING (best_cell, eval_set, metric)
), margins AS MATERIALIZED (
    -- An ECE's draws drift upwards from it. This is `biased_interval` of metrics/_bootstrap.py.
    SELECT cell, best_cell, eval_set, metric, list_aggregate(gaps, 'quantile_cont', [0.025, 0.975]) AS ends,
           if(floor IS NULL, 0, list_avg(gaps) - gap) AS drift,
           gap - (ends[1] - drift - 3 * greatest(drift, 0)) AS below, ends[2] - drift - 3 * least(drift, 0) - gap AS above
    FROM gap_draws
), averaged AS (
    SELECT run_id, suite, dataset, model, training, method, distance, ood_source, ood_size, series, eval_set, metric,
           min(n) AS n, count(*) AS seeds, avg(value) AS value, avg(low) AS low, avg(high) AS high, avg(floor) AS floor,
           seeds_planned, stddev_samp(value) AS spread, avg(gap) AS behind_by,
           board, avg(below) AS below, avg(above) AS above, stddev_samp(gap) AS gap_spread
    FROM paired LEFT JOIN margins USING (cell, best_cell, eval_set, metric) GROUP BY ALL
), bounded AS (
    -- Student's t for 95%. From three degrees of freedom on, Fisher's expansion is within 0.2% of it.
    SELECT *, seeds - 1 AS df,
           CASE df WHEN 0 THEN 0 WHEN 1 THEN 12.706 WHEN 2 THEN 4.303
                   ELSE 1.95996 + 2.37227 / df + 2.8225 / df ^ 2 + 2.55585 / df ^ 3 + 1.58953 / df ^ 4 END AS t,
           t * coalesce(gap_spread, 0) / sqrt(seeds) AS of_seeds,
           behind_by - sqrt(below ^ 2 + of_seeds ^ 2) AS behind_low, behind_by + sqrt(above ^ 2 + of_seeds ^ 2) AS behind_high
    FROM averaged
)
SELECT * EXCLUDE (board, below, above, gap_spread, df, t, of_seeds),
       CASE WHEN count(behind_low) OVER rivals < count(*) OVER rivals THEN NULL
            WHEN behind_low > 1e-6 THEN 'behind'
            WHEN count(*) FILTER (behind_low <= 1e-6) OVER rivals > 1 THEN 'tie' ELSE 'best' END AS rank
FROM bounded WINDOW rivals AS (PARTITION BY board);

-- Each method on each dataset, with the settings that were best on validation rows. A `contest` is one model's figure,
-- and a dataset is ranked in it if it has every method on some seed. A series is named alike on every dataset.
CREATE OR REPLACE VIEW stored.dataset_means AS
WITH named AS (
    SELECT run_id, dataset, model, seed, split_seed, cell, series, best_setting,
           if(count(*) OVER (PARTITION BY run_id, dataset, model, seed, split_seed, training_family, method_family,
                                          distance_family, ood_source, ood_size) > 1, swept, NULL) AS choice,
           method_family || coalesce(' (' || nullif(concat_ws(', ',
               if(training_family NOT IN ('standard', 'as_is') AND min(training_family) OVER of_model <> max(training_family) OVER of_model,
                  training_family, NULL),
               if(min(distance_family) OVER siblings <> max(distance_family) OVER siblings, distance_family, NULL),
               if(min(ood_source) OVER siblings <> max(ood_source) OVER siblings, ood_source, NULL),
               if(ood_size < max(ood_size) OVER of_source, ood_size, NULL)), '') || ')', '') AS entry
    FROM main.cells WHERE NOT ablation
    WINDOW of_model AS (PARTITION BY run_id, dataset, model), siblings AS (PARTITION BY run_id, dataset, model, method_family),
           of_source AS (PARTITION BY run_id, dataset, model, method_family, ood_source)
), chosen AS (
    SELECT s.*, entry, choice, dense_rank() OVER (ORDER BY suite, model, eval_set, metric) AS contest
    FROM named JOIN stored.current_scores s USING (run_id, dataset, model, seed, split_seed, cell, series) WHERE named.best_setting
), counted AS (
    SELECT *, count(*) OVER (PARTITION BY contest, dataset, seed, split_seed) AS present,
           present = count(DISTINCT entry) OVER (PARTITION BY contest, dataset) AS is_shared,
           count(DISTINCT entry) OVER (PARTITION BY contest) AS methods
    FROM chosen
), averaged AS (
    SELECT run_id, suite, model, eval_set, metric, entry AS series, method_family AS method, dataset, count(*) AS seeds,
           seeds_planned, avg(value) AS mean, stddev_samp(value) AS spread,
           list(choice ORDER BY seed, split_seed) FILTER (choice IS NOT NULL) AS chosen_settings,
           contest, methods, round(sign * mean, 12) AS loss, bool_and(present = methods) AS is_ranked, sign
    FROM (FROM counted QUALIFY is_shared = bool_or(is_shared) OVER (PARTITION BY contest, dataset))
    GROUP BY run_id, suite, model, eval_set, metric, entry, method_family, dataset, seeds_planned, contest, methods, sign
)
SELECT *, if(is_ranked, rank() OVER (PARTITION BY contest, dataset ORDER BY loss)
                        + (count(*) OVER (PARTITION BY contest, dataset, loss) - 1) / 2, NULL) AS dataset_rank,
       count(DISTINCT dataset) FILTER (is_ranked) OVER (PARTITION BY contest) AS datasets,
       -- Winning on each of n datasets gives p = 2 / 2^n, which must pass 0.05 once it is multiplied by the pairs.
       if(methods > 1, ceil(log2(20 * greatest(methods * (methods - 1), 1))), NULL)::INTEGER AS datasets_needed
FROM averaged;

-- What storage/results/verdicts.py tests. A positive rank is a dataset on which `first` is the better.
CREATE OR REPLACE VIEW stored.method_pairs AS
WITH testable AS MATERIALIZED (FROM stored.dataset_means WHERE is_ranked AND datasets >= datasets_needed), gaps AS (
    SELECT run_id, contest, a.series AS first, b.series AS second, round(b.loss - a.loss, 12) AS gap
    FROM testable a JOIN testable b USING (run_id, contest, dataset) WHERE a.series < b.series
), ranked AS (
    SELECT *, (sign(gap) * rank() OVER (PARTITION BY contest, first, second ORDER BY gap = 0, abs(gap)))::INTEGER AS signed_rank
    FROM gaps
)
SELECT run_id, contest, first, second, list(signed_rank ORDER BY signed_rank) AS signed_ranks FROM ranked GROUP BY ALL;

-- The leader is picked by these very figures, so Holm's correction counts every pair, and not only the leader's.
CREATE OR REPLACE VIEW main_table AS
WITH ranked AS MATERIALIZED (
    SELECT *, first_value(series) OVER (PARTITION BY contest ORDER BY average_rank, series) AS leader
    FROM (SELECT *, avg(dataset_rank) OVER (PARTITION BY contest, series) AS average_rank FROM stored.dataset_means)
), scaled AS (
    SELECT *, p_value * count(*) OVER (PARTITION BY contest ORDER BY p_value DESC) AS scaled_p
    FROM stored.method_pairs
    LEFT JOIN (SELECT signed_ranks, max(p_value) AS p_value FROM stored.rank_tests GROUP BY ALL) USING (signed_ranks)
    QUALIFY count(p_value) OVER (PARTITION BY contest) = count(*) OVER (PARTITION BY contest)
), corrected AS (
    SELECT contest, unnest([first, second]) AS leader, unnest([second, first]) AS series,
           unnest([1, -1]) * list_sum(signed_ranks) > 0 AS leads, holm AS p_value
    FROM (SELECT *, least(max(scaled_p) OVER (PARTITION BY contest ORDER BY p_value), 1) AS holm FROM scaled)
), tested AS (
    SELECT *, leads AND p_value <= 0.05 AS is_behind FROM ranked LEFT JOIN corrected USING (contest, leader, series)
)
SELECT run_id, suite, model, eval_set, metric, series, method, dataset, seeds, seeds_planned, mean, spread, chosen_settings,
       dataset_rank, average_rank, datasets, datasets_needed, p_value,
       CASE WHEN methods = 1 THEN NULL WHEN datasets < datasets_needed THEN 'too few datasets'
            WHEN count(p_value) OVER rivals = 0 THEN 'not tested' WHEN is_behind THEN 'behind'
            WHEN bool_and(is_behind) OVER rivals THEN 'best' ELSE 'tie' END AS verdict
FROM tested WINDOW rivals AS (PARTITION BY contest);
