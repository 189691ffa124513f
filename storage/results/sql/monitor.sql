-- What `calibrant monitor` found. A window's latest result replaces its earlier ones from the same source.

CREATE OR REPLACE VIEW monitor_windows AS
WITH latest AS (
    -- Release 0.2 knew no sources, and let a window of any logs replace that of others.
    FROM stored.monitor_windows
    QUALIFY row_number() OVER (
        PARTITION BY export_id, every, timezone, "window", coalesce(source, CASE WHEN every IS NULL THEN logs END)
        ORDER BY recorded_at DESC) = 1)
SELECT * REPLACE (
    starts_at AT TIME ZONE 'UTC' AS starts_at, recorded_at AT TIME ZONE 'UTC' AS recorded_at,
    coalesce(source, logs) AS source)
FROM latest
QUALIFY row_number() OVER (
    PARTITION BY export_id, every, timezone, coalesce(latest.source, logs), CASE WHEN every IS NOT NULL THEN "window" END
    ORDER BY latest.recorded_at DESC) = 1;

CREATE OR REPLACE VIEW monitor_groups AS
SELECT w.export, w.export_id, w.source, w.every, w."window", w.starts_at, g.*
FROM stored.monitor_groups g JOIN monitor_windows w USING (run_id, key)
-- A `store clean` that was killed can leave a group both with its words and without.
QUALIFY row_number() OVER (PARTITION BY g.run_id, g.key, g.rank ORDER BY g.topic NULLS FIRST) = 1;

CREATE OR REPLACE VIEW monitor_labels AS
SELECT * REPLACE (sent_at AT TIME ZONE 'UTC' AS sent_at, recorded_at AT TIME ZONE 'UTC' AS recorded_at)
FROM stored.monitor_labels
QUALIFY row_number() OVER (PARTITION BY export_id, source, row_key ORDER BY recorded_at DESC) = 1;

-- Logs without times cannot tell which export came last, so there it is the one of the last pass.
CREATE OR REPLACE VIEW monitor_exports AS
SELECT source, every, timezone, export_id, arg_max(export, (export <> export_id, recorded_at)) AS export,
       first("window" ORDER BY starts_at NULLS LAST) AS first_window,
       first("window" ORDER BY starts_at DESC NULLS LAST) AS last_window, min(starts_at) AS starts_at,
       sum(n)::BIGINT AS n, max(max_error) AS max_error, bool_and(served) AS served,
       rank() OVER (PARTITION BY source, every, timezone
                    ORDER BY max(starts_at) DESC NULLS LAST, if(every IS NULL, max(recorded_at), NULL) DESC) = 1 AS is_latest
FROM monitor_windows GROUP BY source, every, timezone, export_id;
