-- Results by the columns that `slice` names. A copy of the store without texts has no values, and shows their numbers.

CREATE OR REPLACE VIEW slices AS
SELECT run_id, suite, dataset, model, training, seed, split_seed, method, series,
       f.* EXCLUDE (run_id, dataset, model, training, seed, split_seed, cell)
           REPLACE (coalesce(slice, 'value ' || slice_number) AS slice),
       max_error IS NOT DISTINCT FROM
           coalesce(min(max_error) FILTER (past_bound) OVER of_model, min(max_error) OVER of_model) AS featured
FROM stored.advised JOIN stored.slice_figures f USING (run_id, dataset, model, training, seed, split_seed, cell)
WINDOW of_model AS (PARTITION BY run_id, dataset, model);

CREATE OR REPLACE VIEW slice_predictions AS
SELECT p.*, slice_by, slice_number, coalesce(slice, 'value ' || slice_number) AS slice
FROM predictions p
JOIN stored.row_sets s
  ON (s.run_id, s.dataset, s.model, s.training, s.seed, s.split_seed, s.row_set)
   = (p.run_id, p.dataset, p.model, p.training, p.seed, p.split_seed, p.eval_set)
JOIN stored.row_slices r ON r.slices = s.slices AND r."row" = p."row";
