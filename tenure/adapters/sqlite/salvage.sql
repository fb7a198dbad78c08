-- name: tables
SELECT name FROM sqlite_schema
WHERE type = 'table' AND name != 'position' AND name NOT GLOB 'sqlite_*' AND name NOT GLOB 'search_*'

-- name: keys
SELECT tenant, session FROM heads UNION SELECT tenant, session FROM sessions
UNION SELECT tenant, session FROM checkpoints UNION SELECT tenant, session FROM events

-- name: restore_heads
-- The epochs of what is lost are unknown, so the new ones are far above any that they are likely to be.
-- A deletion removes only the blobs of lower epochs.
UPDATE heads SET epoch = epoch + 1000000;
INSERT INTO heads
SELECT tenant, session, (SELECT ifnull(max(epoch), 1000000) FROM heads), max(seq), NULL, ''
FROM (
    SELECT tenant, session, seq FROM events
    UNION ALL SELECT tenant, session, seq FROM checkpoints
    UNION ALL SELECT tenant, session, 1 FROM sessions
)
GROUP BY tenant, session
ON CONFLICT DO UPDATE SET last_seq = max(last_seq, excluded.last_seq);
UPDATE position SET commits = 1;
-- The search index is not copied, but built again.
INSERT INTO search_backlog SELECT tenant, session FROM heads WHERE last_seq > 0;
