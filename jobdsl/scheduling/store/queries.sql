-- The `append_` queries take a JSON array of rows, each an array. Text is cast to its column's type as it is inserted.

-- name: append_journal
INSERT INTO journal SELECT r[1], r[2], r[3], r[4] FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r);

-- name: append_runs
INSERT INTO runs SELECT r[1], r[2], r[3], r[4], r[5], r[6], r[7], r[8], r[9], r[10], r[11], r[12], r[13]
FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r);

-- name: append_actions
INSERT INTO actions SELECT r[1], r[2], r[3], r[4] FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r);

-- name: append_blobs
INSERT INTO blobs SELECT r[1], from_base64(r[2]) FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r);

-- name: live_records
-- A scan keeps the order of insertion, so a key's last row comes last. Grouping would need them all in memory.
SELECT key, record FROM journal WHERE kind = $kind;

-- name: journal_extent
SELECT count(*), coalesce(max(position), 0) FROM journal;

-- name: compact_journal
CREATE OR REPLACE TABLE journal AS
SELECT * FROM journal
WHERE record IS NOT NULL AND position IN (SELECT max(position) FROM journal GROUP BY kind, key);

-- name: blob_keys
SELECT DISTINCT key FROM blobs;

-- name: blobs
SELECT key, rowid, data FROM blobs WHERE key IN (SELECT unnest($keys::VARCHAR[]));

-- name: delete_blobs
DELETE FROM blobs WHERE key IN (SELECT unnest($keys::VARCHAR[]));

-- name: module_hashes_in_history
SELECT DISTINCT unnest(json_extract_string(record, '$.module_hashes.*')) FROM runs WHERE contains(record, '"module_hashes":');

-- name: programs_in_history
SELECT DISTINCT program FROM runs;

-- name: runs_by_tag
SELECT record FROM runs WHERE tag = $tag;

-- name: runs
SELECT record FROM runs
WHERE number < $before AND number >= $since
  AND ($name = '' OR name = $name)
  AND CASE
    WHEN $owner = '' OR owner = $owner THEN true
    WHEN origin <> 'submit' THEN list_contains($shared_jobs::VARCHAR[], owner || '/' || name)
    WHEN contains(record, '"users":') THEN list_has_any(json_extract_string(record, '$.options.users[*]'), $users::VARCHAR[])
  END
  AND ($day IS NULL OR date = $day)
  AND ($states = '' OR contains($states, state))
  AND ($text = '' OR contains(lower(id), $text))
ORDER BY number DESC LIMIT $limit;

-- name: runs_by_tags
SELECT record FROM runs WHERE tag IN (SELECT r[1]::UINTEGER FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r));

-- name: finished_dates
SELECT DISTINCT date FROM runs WHERE name = $name AND state = 'Finished' AND date BETWEEN $first AND $last;

-- name: job_run_numbers
SELECT DISTINCT number // $span * $span AS since FROM runs WHERE origin <> 'submit' ORDER BY since;

-- name: job_runs
SELECT record FROM runs WHERE origin <> 'submit' AND number >= $since AND number < $before;

-- name: ended_before
SELECT id FROM runs WHERE ended < $before AND id NOT IN (SELECT unnest($spared::VARCHAR[]));

-- name: purge
DELETE FROM runs WHERE ended < $before AND id NOT IN (SELECT unnest($spared::VARCHAR[]));

-- name: purge_values
UPDATE runs SET record = json_merge_patch(record, '{"value": null}'), holds_value = false
WHERE ended < $before AND id NOT IN (SELECT unnest($spared::VARCHAR[])) AND holds_value;

-- name: actions
SELECT instant, account, action, target FROM actions ORDER BY rowid DESC LIMIT $limit;

-- name: append_occurrences
INSERT INTO occurrences SELECT r[1], r[2], r[3], r[4], r[5], r[6]
FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r);

-- name: append_inputs
INSERT INTO inputs SELECT r[1], r[2], r[3], r[4], r[5], r[6], r[7]
FROM (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r);

-- name: delete_occurrences
DELETE FROM occurrences USING (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r)
WHERE name = r[1] AND date = r[2]::DATE AND slot = r[3]::BIGINT;

-- name: delete_inputs
DELETE FROM inputs USING (SELECT unnest(from_json($rows, '[["VARCHAR"]]')) AS r)
WHERE name = r[1] AND date = r[2]::DATE AND slot = r[3]::BIGINT;

-- name: occurrences
SELECT date, record FROM occurrences WHERE name = $name AND date BETWEEN $first AND $last;

-- name: occurrence_bounds
SELECT name, min(date), max(date) FROM occurrences GROUP BY name;

-- name: unresolved_dates
SELECT name, date, count(*) FILTER (is_failed), count(*) FILTER (is_stale) FROM occurrences
WHERE is_failed OR is_stale GROUP BY name, date;

-- name: input_sources
SELECT DISTINCT source FROM inputs;

-- name: readers
-- With a $slot other than 0, it selects the readers of every slot of an intraday job.
SELECT source_slot, first_date, last_date, name, date, slot FROM inputs
WHERE source = $name AND (source_slot = 0) = ($slot = 0) AND first_date <= $last AND last_date >= $first;
