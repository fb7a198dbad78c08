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

-- name: agents
SELECT agent, count(*) FROM sessions WHERE state != 'COMPLETED' GROUP BY agent

-- name: deleted
SELECT tenant, session FROM heads WHERE last_seq = 0 ORDER BY tenant, session LIMIT ?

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
