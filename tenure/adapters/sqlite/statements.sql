-- name: head
SELECT epoch, last_seq, owner FROM heads WHERE tenant = ? AND session = ?

-- name: checkpoint
SELECT seq, type, CAST(body AS BLOB), checksum FROM checkpoints WHERE tenant = ? AND session = ?

-- name: events
SELECT seq, type, CAST(body AS BLOB), checksum FROM events
WHERE tenant = ? AND session = ? AND seq > ? ORDER BY seq LIMIT ?

-- name: events_at
SELECT seq, type, CAST(body AS BLOB), checksum FROM events
WHERE tenant = ? AND session = ? AND seq IN (SELECT value FROM json_each(?)) ORDER BY seq

-- name: row
SELECT body FROM records WHERE tenant = ? AND session = ? AND kind = ? AND id = ?

-- name: rows_from_last
SELECT kind, id, body, open FROM records
WHERE tenant = ?1 AND session = ?2 AND kind = ?3 AND id < ?5 ORDER BY id DESC LIMIT coalesce(?4, -1)

-- name: summary
SELECT * FROM sessions WHERE tenant = ? AND session = ?

-- name: backlog
SELECT tenant, session FROM search_backlog
WHERE (tenant, session) >= (?, ?) ORDER BY tenant, session LIMIT ?

-- name: index_entry
SELECT seq, terms FROM search_entries WHERE tenant = ? AND session = ?

-- name: has_index
SELECT 1 FROM sqlite_schema WHERE name = 'search_entries'

-- name: dropped_entry
SELECT id FROM search_entries WHERE tenant IS NULL LIMIT 1

-- name: deleted_term_in_a_merge
SELECT 1 FROM search_terms_idx AS page WHERE length(term) > 16
-- FTS5 names some pages by a whole term. Secure deletion misses those of the pages that an
-- unfinished merge has moved, which go only when that merge ends.
    AND NOT EXISTS (SELECT 1 FROM search_terms_data WHERE id = (segid << 37) + (pgno >> 1) - 1)
    AND NOT EXISTS (SELECT 1 FROM search_terms(substr(CAST(page.term AS TEXT), 2)))
LIMIT 1

-- name: index_again
UPDATE search_entries SET tenant = NULL, session = NULL WHERE tenant = ?1 AND session = ?2;
DELETE FROM search_endings WHERE tenant = ?1 AND session = ?2;
DELETE FROM search_decisions WHERE tenant = ?1 AND session = ?2;
INSERT OR IGNORE INTO search_backlog VALUES (?1, ?2);

-- name: open_items
SELECT session, kind, id, body, open FROM (
    SELECT *, CAST(substr(body, instr(body, CAST(',"requested_at":' AS BLOB)) + 16, 24) AS REAL) AS at
    FROM records INDEXED BY records_open WHERE open AND kind = 'items' AND tenant = ?1
) WHERE at >= CAST(?4 AS REAL) AND (at, session, id) > (CAST(?4 AS REAL), ?2, ?3)
ORDER BY at, session, id LIMIT ?5

-- name: schedules
SELECT session, kind, id, body, open FROM records INDEXED BY records_schedules
WHERE open AND kind = 'schedules' AND tenant = ? AND (id, session) > (?, ?)
ORDER BY id, session LIMIT ?

-- name: schedules_named
SELECT session, kind, id, body, open FROM records INDEXED BY records_schedules
WHERE open AND kind = 'schedules' AND tenant = ? AND id = ? AND session > ?
ORDER BY session LIMIT ?

-- name: keys
SELECT tenant, session FROM heads
WHERE (tenant, session) > (?, ?) AND last_seq > 0 ORDER BY tenant, session LIMIT ?

-- name: unfinished
SELECT tenant, session FROM sessions AS s INDEXED BY sessions_active
WHERE active AND (tenant, session) > (?1, ?2) AND (?5 OR state <> 'PAUSED' OR NOT EXISTS (
    SELECT 1 FROM heads AS h WHERE (h.tenant, h.session, owner) = (s.tenant, s.session, ?3)
))
ORDER BY tenant, session LIMIT ?4

-- name: timers
SELECT wake_at, tenant, session FROM sessions INDEXED BY sessions_by_wake
WHERE wake_at IS NOT NULL AND (wake_at, tenant, session) > (?, ?, ?)
ORDER BY wake_at, tenant, session LIMIT ?

-- name: census
SELECT state, count(*), sum(queued), sum(pending) FROM sessions GROUP BY state;

-- name: agents
SELECT agent, count(*) FROM sessions WHERE state != 'COMPLETED' GROUP BY agent

-- name: app_versions
SELECT app_version, count(*) FROM sessions INDEXED BY sessions_not_idle
-- This gives the column to a store of version 1, which is read as it is.
NATURAL LEFT JOIN (SELECT NULL AS app_version)
WHERE tenant = ? AND state != 'IDLE' AND (
    app_version IS NOT NULL OR state IN ('RUNNING', 'WAITING_APPROVAL') OR (state = 'PAUSED' AND active)
) GROUP BY app_version

-- name: tenants
SELECT * FROM (
    -- It steps from one name to the next, and reads no session that is at rest.
    WITH RECURSIVE names (name) AS (
        SELECT (SELECT tenant FROM sessions WHERE tenant >= ?1 ORDER BY tenant LIMIT 1)
        UNION ALL
        SELECT (SELECT tenant FROM sessions WHERE tenant > name ORDER BY tenant LIMIT 1)
        FROM names WHERE name IS NOT NULL
    )
    SELECT name,
        (SELECT count(*) FROM sessions WHERE tenant = name AND state = 'RUNNING' AND state <> 'IDLE')
            AS running,
        (SELECT count(*) FROM sessions WHERE tenant = name AND state = 'PAUSED' AND state <> 'IDLE')
            AS paused,
        (SELECT count(*) FROM sessions WHERE tenant = name AND state = 'FAILED' AND state <> 'IDLE')
            AS failed,
        (SELECT coalesce(sum(queued), 0) FROM (
            SELECT queued FROM sessions INDEXED BY sessions_not_idle
            WHERE tenant = name AND state <> 'IDLE'
                AND state IN ('RUNNING', 'WAITING_APPROVAL', 'PAUSED', 'DRAINING', 'FAILED')
            UNION ALL SELECT queued FROM sessions WHERE tenant = name
                AND (state = 'IDLE' OR state = 'COMPLETED') AND queued + pending > 0
        ) AS s) AS queued,
        (SELECT coalesce(sum(pending), 0) FROM (
            SELECT pending FROM sessions INDEXED BY sessions_not_idle
            WHERE tenant = name AND state <> 'IDLE'
                AND state IN ('RUNNING', 'WAITING_APPROVAL', 'PAUSED', 'DRAINING', 'FAILED')
            UNION ALL SELECT pending FROM sessions WHERE tenant = name
                AND (state = 'IDLE' OR state = 'COMPLETED') AND queued + pending > 0
        ) AS s) AS pending
    FROM names WHERE name IS NOT NULL
) AS totals WHERE NOT ?2 OR paused + failed + queued + pending > 0 LIMIT ?3

-- name: at_work
SELECT tenant, session FROM sessions
WHERE (tenant, session) > (?, ?) AND state NOT IN ('IDLE', 'FAILED', 'COMPLETED')
ORDER BY tenant, session LIMIT ?

-- name: deleted
SELECT tenant, session FROM heads WHERE last_seq = 0 ORDER BY tenant, session LIMIT ?

-- name: set_rate_note
DELETE FROM rate_notes WHERE name = ?1 AND host <> ?2 AND expires < ?3;
INSERT OR REPLACE INTO rate_notes (name, host, expires, body) VALUES (?1, ?2, ?3 + ?4, ?5);

-- name: rate_notes
SELECT body FROM rate_notes WHERE name = ? ORDER BY host

-- name: log_host
INSERT INTO host_log (body) VALUES (?1);
DELETE FROM host_log WHERE seq <= last_insert_rowid() - 10000;

-- name: host_log
SELECT seq, body FROM host_log ORDER BY seq DESC LIMIT ?

-- name: log_access
INSERT OR IGNORE INTO access_log VALUES (?1, ?2);

-- name: access_log
SELECT seq, body FROM access_log WHERE seq >= ? ORDER BY seq

-- name: has_access_log
SELECT 1 FROM sqlite_schema WHERE name = 'access_log'

-- name: set_token
DELETE FROM tokens WHERE digest = ?1;
INSERT INTO tokens SELECT ?1, ?2 WHERE ?2 IS NOT NULL;

-- name: token
SELECT body FROM tokens WHERE digest = ?

-- name: tokens
SELECT digest, body FROM tokens ORDER BY digest

-- name: probe
INSERT INTO probes VALUES (1, 1) ON CONFLICT DO UPDATE SET count = count + 1

-- name: tails
SELECT heads.tenant, heads.session, last_seq, checksum FROM heads
LEFT JOIN events ON (events.tenant, events.session, seq) = (heads.tenant, heads.session, last_seq)
WHERE last_seq > 0 ORDER BY heads.tenant, heads.session

-- name: has_event
SELECT EXISTS (
    SELECT * FROM events
    WHERE tenant = ? AND session = ? AND seq > ? AND type IN (SELECT value FROM json_each(?))
)

-- name: replace_event
UPDATE events SET type = ?5, body = ?6, checksum = ?7
WHERE tenant = ?1 AND session = ?2 AND seq = ?4 AND checksum IN (?3, ?7)

-- name: delete_before
DELETE FROM events WHERE tenant = ?1 AND session = ?2 AND seq < ?3;
DELETE FROM checkpoints WHERE tenant = ?1 AND session = ?2 AND seq < ?3;

-- name: delete_row
DELETE FROM records WHERE tenant = ? AND session = ? AND kind = ? AND id = ?

-- name: read_by_all
SELECT min(seq) FROM (
    SELECT coalesce(seq, 0) AS seq FROM projections
    LEFT JOIN offsets ON tenant = ?1 AND session = ?2 AND projection = name
    UNION ALL
    SELECT seq - 1 FROM dead_letters WHERE tenant = ?1 AND session = ?2
)

-- name: enrol
INSERT OR IGNORE INTO projections VALUES (?1)

-- name: forget
DELETE FROM projections WHERE name = ?1;
DELETE FROM offsets WHERE projection = ?1;
DELETE FROM dead_letters WHERE projection = ?1;

-- name: projections
SELECT name FROM projections ORDER BY name

-- name: behind
SELECT heads.tenant, heads.session, coalesce(seq, 0), last_seq FROM heads
LEFT JOIN offsets ON (offsets.tenant, offsets.session, projection) = (heads.tenant, heads.session, ?)
WHERE (heads.tenant, heads.session) > (?, ?) AND last_seq > coalesce(seq, 0)
ORDER BY heads.tenant, heads.session LIMIT ?

-- name: offset
SELECT seq FROM offsets WHERE projection = ? AND tenant = ? AND session = ?

-- name: advance
INSERT OR REPLACE INTO dead_letters SELECT tenant, session, name, seq, ?6 FROM events, projections
WHERE name = ?1 AND tenant = ?2 AND session = ?3 AND seq = ?4
  AND checksum = ?5 AND ?6 IS NOT NULL;
INSERT INTO offsets SELECT tenant, session, name, seq FROM events, projections
WHERE name = ?1 AND tenant = ?2 AND session = ?3 AND seq = ?4
  AND checksum = ?5
ON CONFLICT DO UPDATE SET seq = max(seq, excluded.seq);

-- name: dead_letters
SELECT tenant, session, seq, error FROM dead_letters
WHERE projection = ? ORDER BY tenant, session, seq

-- name: drop_dead_letter
DELETE FROM dead_letters
WHERE projection = ?1 AND tenant = ?2 AND session = ?3 AND seq = ?4
