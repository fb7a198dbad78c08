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
DELETE FROM events WHERE tenant = :tenant AND session = :id AND seq < :seq;
DELETE FROM checkpoints WHERE tenant = :tenant AND session = :id AND seq < :seq;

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
INSERT OR IGNORE INTO projections VALUES (:projection)

-- name: forget
DELETE FROM projections WHERE name = :projection;
DELETE FROM offsets WHERE projection = :projection;
DELETE FROM dead_letters WHERE projection = :projection;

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
INSERT OR REPLACE INTO dead_letters SELECT tenant, session, name, seq, :error FROM events, projections
WHERE name = :projection AND tenant = :tenant AND session = :id AND seq = :seq
  AND checksum = :checksum AND :error IS NOT NULL;
INSERT INTO offsets SELECT tenant, session, name, seq FROM events, projections
WHERE name = :projection AND tenant = :tenant AND session = :id AND seq = :seq
  AND checksum = :checksum
ON CONFLICT DO UPDATE SET seq = max(seq, excluded.seq);

-- name: dead_letters
SELECT tenant, session, seq, error FROM dead_letters
WHERE projection = ? ORDER BY tenant, session, seq

-- name: drop_dead_letter
DELETE FROM dead_letters
WHERE projection = :projection AND tenant = :tenant AND session = :id AND seq = :seq
