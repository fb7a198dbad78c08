-- {rows} stands for a table of parameters. See `Connections.run_many`.

-- name: moved_heads
SELECT json_group_array(json_array(wanted.column1, heads.batch IS wanted.column6))
FROM {rows} AS wanted
LEFT JOIN heads ON heads.tenant = wanted.column2 AND heads.session = wanted.column3
WHERE coalesce(heads.epoch, 0) != wanted.column4 OR coalesce(heads.last_seq, 0) != wanted.column5
   OR heads.batch IS wanted.column6

-- name: put_heads
INSERT OR REPLACE INTO heads SELECT * FROM {rows}

-- name: put_events
INSERT OR FAIL INTO events SELECT * FROM {rows}

-- name: put_records
INSERT OR REPLACE INTO records SELECT * FROM {rows}

-- name: put_sessions
INSERT OR REPLACE INTO sessions SELECT * FROM {rows}

-- name: put_checkpoints
INSERT OR REPLACE INTO checkpoints SELECT * FROM {rows}

-- name: set_aside
INSERT INTO damaged_events
SELECT * FROM events WHERE tenant = :tenant AND session = :session AND seq BETWEEN :first AND :last;
DELETE FROM events WHERE tenant = :tenant AND session = :session AND seq BETWEEN :first AND :last;

-- name: clear_derived
DELETE FROM sessions WHERE tenant = :tenant AND session = :session;
DELETE FROM records WHERE tenant = :tenant AND session = :session;
DELETE FROM checkpoints WHERE tenant = :tenant AND session = :session;

-- name: clear_events
DELETE FROM events WHERE tenant = :tenant AND session = :session;
DELETE FROM damaged_events WHERE tenant = :tenant AND session = :session;
DELETE FROM offsets WHERE tenant = :tenant AND session = :session;
DELETE FROM dead_letters WHERE tenant = :tenant AND session = :session;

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
WHERE tenant = ? AND session = ? AND kind = ? ORDER BY id DESC LIMIT ?

-- name: summary
SELECT * FROM sessions WHERE tenant = ? AND session = ?

-- name: sessions
SELECT * FROM sessions
WHERE tenant = ?1 AND session > ?2 AND (?3 IS NULL OR state = ?3) AND (?4 OR NOT archived)
ORDER BY session LIMIT ?5

-- name: sessions_not_idle
SELECT * FROM sessions INDEXED BY sessions_not_idle
WHERE tenant = ?1 AND session > ?2 AND state = ?3 AND (?4 OR NOT archived) AND state != 'IDLE'
ORDER BY session LIMIT ?5

-- name: open_items
SELECT session, kind, id, body, open FROM records INDEXED BY records_open
WHERE open AND tenant = ? AND (session, id) > (?, ?) ORDER BY session, id LIMIT ?

-- name: keys
SELECT tenant, session FROM heads
WHERE (tenant, session) > (?, ?) AND last_seq > 0 ORDER BY tenant, session LIMIT ?

-- name: unfinished
SELECT tenant, session FROM sessions INDEXED BY sessions_active
WHERE active AND (tenant, session) > (?, ?) ORDER BY tenant, session LIMIT ?

-- name: timers
SELECT wake_at, tenant, session FROM sessions INDEXED BY sessions_by_wake
WHERE wake_at IS NOT NULL AND (wake_at, tenant, session) > (?, ?, ?)
ORDER BY wake_at, tenant, session LIMIT ?

-- name: census
SELECT state, count(*), sum(queued), sum(pending) FROM sessions GROUP BY state;

-- name: log_host
INSERT INTO host_log (body) VALUES (?);
DELETE FROM host_log WHERE seq <= last_insert_rowid() - 10000;

-- name: host_log
SELECT seq, body FROM host_log ORDER BY seq DESC LIMIT ?

-- name: set_token
DELETE FROM tokens WHERE digest = :digest;
INSERT INTO tokens SELECT :digest, :body WHERE :body IS NOT NULL;

-- name: token
SELECT body FROM tokens WHERE digest = ?

-- name: tokens
SELECT digest, body FROM tokens ORDER BY digest

-- name: probe
INSERT INTO probes VALUES (1, 1) ON CONFLICT DO UPDATE SET count = count + 1
