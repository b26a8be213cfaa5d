-- One block for each format version. A new store runs them all, an older one those that it lacks.
-- No table has an index or a key: DuckDB's indexes grow without bound under constant change.

-- name: 1
CREATE TABLE format (version INTEGER NOT NULL);

-- Live records as JSON. The last row of a (kind, key) counts, and a null record deletes it.
CREATE TABLE journal (position BIGINT, kind VARCHAR, key VARCHAR, record VARCHAR);

-- Archived runs: the full record, and the columns that searches filter on. `tag` is the CRC-32 of the ID.
CREATE TABLE runs (
    number BIGINT, id VARCHAR, name VARCHAR, owner VARCHAR, state VARCHAR,
    date DATE, slot BIGINT, ended BIGINT, program VARCHAR, tag UINTEGER, record VARCHAR
);

-- The successful runs that were purged.
CREATE TABLE purged_successes (name VARCHAR, date DATE, slot BIGINT);

-- Programs, payloads and large arguments, each in one or more rows, in order. Empty data refers to the file `blobs/<key>`.
CREATE TABLE blobs (key VARCHAR, data BLOB);

-- The audit log.
CREATE TABLE actions (instant BIGINT, account VARCHAR, action VARCHAR, target VARCHAR);

-- name: 2
-- The file is in DuckDB's storage version 1.0.0 from here on, and the write-ahead log always ends in zeros.
-- `holds_value` is true if the record contains the run's value.
CREATE OR REPLACE TABLE runs AS
SELECT *, coalesce(record ->> 'origin', 'submit') AS origin, (record ->> 'value') IS NOT NULL AS holds_value FROM runs;

-- name: 3
-- One row for each occurrence whose current run has ended. `scheduling/migration.py` adds those of the archived runs.
CREATE TABLE occurrences (name VARCHAR, date DATE, slot BIGINT, is_failed BOOLEAN, is_stale BOOLEAN, record VARCHAR);

-- What each Finished occurrence that is not stale has read: dates of another job's occurrences, or of a stored table.
CREATE TABLE inputs (
    source VARCHAR, source_slot BIGINT, first_date DATE, last_date DATE, name VARCHAR, date DATE, slot BIGINT
);

INSERT INTO occurrences
SELECT name, date, key_slot, false, false, json_object(
    'name', name, 'date', date, 'slot', key_slot, 'state', 'Finished', 'at', coalesce(max(slot), 0),
    'covered_slot', max(slot), 'is_intraday', key_slot <> 0
)
FROM (
    SELECT *, CASE WHEN count(DISTINCT slot) OVER (PARTITION BY name, date) > 1 THEN coalesce(slot, 0) ELSE 0 END AS key_slot
    FROM purged_successes
)
GROUP BY name, date, key_slot ORDER BY date;

DROP TABLE purged_successes;
