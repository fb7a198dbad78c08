-- Each is a transaction of its own, and may be sent twice.

-- name: append
-- An append with an input that is not new is made to expect epoch -1, which no head has. Whoever
-- adds an input also moves the head, so one that this statement cannot see yet refuses it too.
SELECT tenure.append(
    $1::bytea[], $2::bytea[], $3,
    CASE WHEN cardinality($42::bigint[]) = 0 THEN $4::bigint[] ELSE ARRAY(
        SELECT CASE WHEN at IN (
            SELECT of FROM unnest($42, $43::bytea[]) AS new (of, input) WHERE (
                SELECT true FROM tenure.records
                WHERE (tenant, session, kind, id) = ($1[of], $2[of], 'inputs', input)
            )
        ) THEN -1 ELSE epoch END
        FROM unnest($4) WITH ORDINALITY AS expected (epoch, at) ORDER BY at
    ) END,
    $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20,
    $21, $22, $23, $24, $25, $26, $27, $28, $29, $30, $31, $32, $33, $34, $35, $36, $37, $38, $39,
    $40, $41
) FROM tenure.begin_commit($44, $45, $46, $47) AS is_whole WHERE is_whole

-- name: watermarks
SELECT id, max(count) FROM tenure.watermarks WHERE id = ANY($1) GROUP BY id

-- name: truncate
WITH restored AS (
    INSERT INTO tenure.watermarks
    SELECT id, count, now() FROM unnest($1::text[], $2::bigint[]) AS mark (id, count),
        tenure.commit_durably()
    ON CONFLICT DO NOTHING
), torn AS (
    UPDATE tenure.heads SET epoch = epoch + $3, last_seq = last_seq + $3, batch = ''
    WHERE last_seq > 0 AND (tenant, session) IN (
        SELECT tenant, session FROM tenure.sessions
        WHERE state NOT IN ('IDLE', 'COMPLETED') OR active OR queued > 0 OR wake_at IS NOT NULL
        UNION SELECT * FROM unnest($4::bytea[], $5::bytea[])
    )
    RETURNING tenant, session
), woken AS (
    UPDATE tenure.sessions SET active = true WHERE (tenant, session) IN (SELECT * FROM torn)
)
SELECT count(*) FROM torn

-- name: head
SELECT epoch, last_seq, owner,
    CASE WHEN owner IS NULL THEN 'dead' ELSE coalesce(status, 'silent') END
FROM tenure.heads LEFT JOIN tenure.members_v2 ON host = owner
WHERE tenant = $1 AND session = $2
UNION ALL SELECT epoch, 0, NULL, 'dead' FROM tenure.tombstone($1, $2)
WHERE NOT EXISTS (SELECT FROM tenure.heads WHERE tenant = $1 AND session = $2)

-- name: checkpoint
SELECT seq, type, body, checksum FROM tenure.checkpoints WHERE tenant = $1 AND session = $2

-- name: events
SELECT seq, type, body, checksum FROM tenure.events
WHERE tenant = $1 AND session = $2 AND seq > $3 ORDER BY seq LIMIT $4

-- name: events_at
SELECT seq, type, body, checksum FROM tenure.events
WHERE tenant = $1 AND session = $2 AND seq = ANY($3) ORDER BY seq

-- name: row
SELECT body FROM tenure.records WHERE tenant = $1 AND session = $2 AND kind = $3 AND id = $4

-- name: rows_from_last
SELECT kind, id, body, open FROM tenure.records
WHERE tenant = $1 AND session = $2 AND kind = $3 AND id < $5 ORDER BY id DESC LIMIT $4

-- name: summary
SELECT * FROM tenure.sessions WHERE tenant = $1 AND session = $2

-- name: backlog
SELECT tenant, session FROM tenure.search_backlog
WHERE (tenant, session) >= ($1, $2) ORDER BY tenant, session LIMIT $3

-- name: index_entry
SELECT seq, terms FROM tenure.search_entries WHERE tenant = $1 AND session = $2

-- name: index
SELECT tenure.index($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)

-- name: open_items
SELECT session, kind, id, body, open FROM tenure.records
WHERE open AND kind = 'items' AND tenant = $1
    AND (tenure.requested_at(body), session, id) > ($4::text::float8, $2, $3)
ORDER BY tenure.requested_at(body), session, id LIMIT $5

-- name: schedules
SELECT session, kind, id, body, open FROM tenure.records
WHERE open AND kind = 'schedules' AND tenant = $1 AND (id, session) > ($2, $3)
ORDER BY id, session LIMIT $4

-- name: schedules_named
SELECT session, kind, id, body, open FROM tenure.records
WHERE open AND kind = 'schedules' AND tenant = $1 AND id = $2 AND session > $3
ORDER BY session LIMIT $4

-- name: keys
SELECT tenant, session FROM tenure.heads
WHERE (tenant, session) > ($1, $2) AND last_seq > 0 ORDER BY tenant, session LIMIT $3

-- name: unfinished
SELECT tenant, session FROM tenure.sessions AS s
WHERE active AND (tenant, session) > ($1, $2) AND NOT EXISTS (
    SELECT FROM tenure.heads AS h JOIN tenure.members_v2 ON host = owner
    WHERE (h.tenant, h.session) = (s.tenant, s.session) AND status = 'alive' AND owner <> $3
) AND ($5 OR state <> 'PAUSED' OR NOT EXISTS (
    SELECT FROM tenure.heads AS h WHERE (h.tenant, h.session, owner) = (s.tenant, s.session, $3)
))
ORDER BY tenant, session LIMIT $4

-- name: timers
SELECT wake_at, tenant, session FROM tenure.sessions
WHERE wake_at IS NOT NULL AND (wake_at, tenant, session) > ($1, $2, $3)
ORDER BY wake_at, tenant, session LIMIT $4

-- name: census
SELECT state, count(*), sum(queued)::bigint, sum(pending)::bigint FROM tenure.sessions
GROUP BY state

-- name: agents
SELECT agent, count(*) FROM tenure.sessions WHERE state <> 'COMPLETED' GROUP BY agent

-- name: app_versions
SELECT app_version, count(*) FROM tenure.sessions
WHERE tenant = $1 AND state <> 'IDLE' AND (
    app_version IS NOT NULL OR state IN ('RUNNING', 'WAITING_APPROVAL') OR (state = 'PAUSED' AND active)
) GROUP BY app_version

-- name: tenants
SELECT * FROM (
    -- It steps from one name to the next, and reads no session that is at rest.
    WITH RECURSIVE names (name) AS (
        SELECT (SELECT tenant FROM tenure.sessions WHERE tenant >= $1 ORDER BY tenant LIMIT 1)
        UNION ALL
        SELECT (SELECT tenant FROM tenure.sessions WHERE tenant > name ORDER BY tenant LIMIT 1)
        FROM names WHERE name IS NOT NULL
    )
    SELECT name,
        (SELECT count(*) FROM tenure.sessions WHERE tenant = name AND state = 'RUNNING' AND state <> 'IDLE')
            AS running,
        (SELECT count(*) FROM tenure.sessions WHERE tenant = name AND state = 'PAUSED' AND state <> 'IDLE')
            AS paused,
        (SELECT count(*) FROM tenure.sessions WHERE tenant = name AND state = 'FAILED' AND state <> 'IDLE')
            AS failed,
        (SELECT coalesce(sum(queued), 0) FROM (
            SELECT queued FROM tenure.sessions WHERE tenant = name AND state <> 'IDLE'
                AND state IN ('RUNNING', 'WAITING_APPROVAL', 'PAUSED', 'DRAINING', 'FAILED')
            UNION ALL SELECT queued FROM tenure.sessions WHERE tenant = name
                AND (state = 'IDLE' OR state = 'COMPLETED') AND queued + pending > 0
        ) AS s)::bigint AS queued,
        (SELECT coalesce(sum(pending), 0) FROM (
            SELECT pending FROM tenure.sessions WHERE tenant = name AND state <> 'IDLE'
                AND state IN ('RUNNING', 'WAITING_APPROVAL', 'PAUSED', 'DRAINING', 'FAILED')
            UNION ALL SELECT pending FROM tenure.sessions WHERE tenant = name
                AND (state = 'IDLE' OR state = 'COMPLETED') AND queued + pending > 0
        ) AS s)::bigint AS pending
    FROM names WHERE name IS NOT NULL
) AS totals WHERE NOT $2 OR paused + failed + queued + pending > 0 LIMIT $3

-- name: at_work
SELECT tenant, session FROM tenure.sessions
WHERE (tenant, session) > ($1, $2) AND state NOT IN ('IDLE', 'FAILED', 'COMPLETED')
ORDER BY tenant, session LIMIT $3

-- name: deleted
SELECT tenant, session FROM tenure.heads WHERE last_seq = 0 ORDER BY tenant, session LIMIT $1

-- name: anonymize
WITH moved AS (
    DELETE FROM tenure.heads USING tenure.commit_durably() WHERE (tenant, session) IN (
        SELECT tenant, session FROM tenure.heads
        WHERE (tenant, session) IN (SELECT * FROM unnest($1::bytea[], $2::bytea[])) AND last_seq = 0
        ORDER BY tenant, session FOR UPDATE
    )
    RETURNING tenure.tombstone_digest(tenant, session), epoch, batch
)
INSERT INTO tenure.tombstones SELECT * FROM moved
ON CONFLICT (digest) DO UPDATE SET (epoch, batch) = (excluded.epoch, excluded.batch)

-- name: set_rate_note
WITH expired AS (DELETE FROM tenure.rate_notes WHERE name = $1 AND host <> $2 AND expires < $3)
INSERT INTO tenure.rate_notes (name, host, expires, body) VALUES ($1, $2, $3 + $4, $5)
ON CONFLICT (name, host) DO UPDATE SET body = excluded.body, expires = excluded.expires

-- name: rate_notes
SELECT body FROM tenure.rate_notes WHERE name = $1 ORDER BY host

-- name: log_host
WITH new AS (INSERT INTO tenure.host_log (body) VALUES ($1) RETURNING seq)
DELETE FROM tenure.host_log WHERE seq <= (SELECT seq - 10000 FROM new)

-- name: host_log
SELECT seq, body FROM tenure.host_log ORDER BY seq DESC LIMIT $1

-- name: log_access
-- The update changes nothing, but makes an entry that is sent again wait for the standby.
INSERT INTO tenure.access_log SELECT $1, $2 FROM tenure.commit_durably()
ON CONFLICT (seq) DO UPDATE SET seq = excluded.seq

-- name: access_log
SELECT seq, body FROM tenure.access_log WHERE seq >= $1 ORDER BY seq

-- name: put_token
INSERT INTO tenure.tokens SELECT $1, $2 FROM tenure.commit_durably()
ON CONFLICT (digest) DO UPDATE SET body = excluded.body

-- name: delete_token
DELETE FROM tenure.tokens USING tenure.commit_durably() WHERE digest = $1

-- name: token
SELECT body FROM tenure.tokens WHERE digest = $1

-- name: tokens
SELECT digest, body FROM tenure.tokens ORDER BY digest

-- name: put_blob
INSERT INTO tenure.blobs SELECT $1, $2, $3, $4 FROM tenure.commit_durably()
ON CONFLICT (tenant, session, name) DO UPDATE SET body = excluded.body

-- name: blob
SELECT body FROM tenure.blobs WHERE tenant = $1 AND session = $2 AND name = $3

-- name: blob_names
SELECT name FROM tenure.blobs WHERE tenant = $1 AND session = $2 ORDER BY name

-- name: delete_blobs
DELETE FROM tenure.blobs WHERE tenant = $1 AND session = $2 AND name = ANY($3)

-- name: renew
WITH earlier AS (
    DELETE FROM tenure.hosts WHERE host = $1 AND renewal IN (
        SELECT renewal FROM tenure.hosts WHERE host = $1 FOR UPDATE SKIP LOCKED
    )
)
INSERT INTO tenure.hosts (host, info, expires_at, backend, machine, pid, dead, server)
SELECT $1, $2, now() + make_interval(secs => $3), $4, $5, $6, false, pg_postmaster_start_time()
FROM tenure.commit_locally()

-- name: mark_dead
INSERT INTO tenure.hosts (host, info, expires_at, machine, pid, dead)
SELECT host, info, now(), machine, pid, true FROM tenure.members_v2, tenure.commit_locally()
WHERE host = $1 AND NOT dead

-- name: members
WITH missed AS (
    UPDATE tenure.hosts SET missed_at = CASE WHEN missed_at IS NULL THEN now() END
    FROM tenure.commit_locally() WHERE (host, renewal) IN (
        SELECT host, renewal FROM tenure.members_v2
        WHERE NOT dead AND (missed_at IS NULL) = (
            (server <> pg_postmaster_start_time()) IS TRUE
            OR backend NOT IN (SELECT pid FROM pg_stat_activity)
        )
        FOR UPDATE SKIP LOCKED
    )
)
SELECT host, status, info, machine, pid FROM tenure.members_v2
WHERE expires_at > now() - interval '10 minutes' OR (machine = $1 AND NOT dead) ORDER BY host

-- name: forget_hosts
WITH unused AS (
    DELETE FROM tenure.watermarks USING tenure.commit_locally() WHERE (id, count) IN (
        SELECT id, count FROM tenure.watermarks WHERE written_at < now() - interval '30 days'
        FOR UPDATE SKIP LOCKED
    )
)
DELETE FROM tenure.hosts USING tenure.commit_locally() WHERE (host, renewal) IN (
    SELECT host, renewal FROM tenure.hosts WHERE expires_at < now() - interval '30 days'
    FOR UPDATE SKIP LOCKED
)

-- name: send
WITH sent AS (INSERT INTO tenure.messages (host, body) VALUES ($1, $2))
SELECT FROM pg_notify($3, ''), tenure.commit_locally()

-- name: receive
WITH received AS (
    DELETE FROM tenure.messages WHERE host = $1 AND id IN (
        SELECT id FROM tenure.messages WHERE host = $1 ORDER BY id LIMIT $2
    )
    RETURNING id, body
)
SELECT body FROM received ORDER BY id

-- name: drop_stale_messages
DELETE FROM tenure.messages WHERE (host, id) IN (
    SELECT host, id FROM tenure.messages WHERE sent_at < now() - interval '20 s'
    FOR UPDATE SKIP LOCKED
)

-- name: backend
SELECT pg_backend_pid()

-- name: running
SELECT wait_event FROM pg_stat_activity WHERE state = 'active' AND starts_with(query, $1)

-- name: terminate
SELECT pg_terminate_backend(pid) FROM pg_stat_activity
WHERE state = 'active' AND starts_with(query, $1) AND wait_event IS DISTINCT FROM 'SyncRep'

-- name: waiting_for_standby
SELECT pid FROM pg_stat_activity
WHERE wait_event = 'SyncRep' AND starts_with(query, '/* tenure ')
  AND query_start < now() - make_interval(secs => $1)

-- name: server
SELECT current_setting('transaction_read_only') = 'on',
    EXISTS (SELECT FROM pg_tables WHERE schemaname = 'tenure' AND tablename = 'migrations')

-- name: schema_version
SELECT coalesce(max(version), 0) FROM tenure.migrations

-- name: leases_held
SELECT count(DISTINCT host) FROM tenure.hosts
WHERE expires_at > now() AND host NOT IN (SELECT host FROM tenure.hosts WHERE dead)

-- name: migrate
DO $migration$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('tenure.migrations'));
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tenure') THEN
        CREATE SCHEMA tenure;
    END IF;
    CREATE TABLE IF NOT EXISTS tenure.migrations (version integer PRIMARY KEY);
    INSERT INTO tenure.migrations VALUES ({version}) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        EXECUTE $step${step}$step$;
    END IF;
END $migration$

-- The Maintenance port

-- name: tails
SELECT tenant, session, last_seq, checksum FROM tenure.heads AS h LEFT JOIN LATERAL (
    SELECT checksum FROM tenure.events AS e
    WHERE (e.tenant, e.session, e.seq) = (h.tenant, h.session, h.last_seq) LIMIT 1
) AS last ON true
WHERE last_seq > 0 ORDER BY tenant, session

-- name: prune
SELECT tenure.prune_unless($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)

-- name: read_by_all
SELECT least(
    (SELECT min(coalesce(seq, 0)) FROM tenure.projections
     LEFT JOIN tenure.offsets ON tenant = $1 AND session = $2 AND projection = name),
    (SELECT min(seq) - 1 FROM tenure.dead_letters WHERE tenant = $1 AND session = $2)
)

-- name: enrol
INSERT INTO tenure.projections VALUES ($1) ON CONFLICT DO NOTHING

-- name: forget
DELETE FROM tenure.projections WHERE name = $1

-- name: projections
SELECT name FROM tenure.projections ORDER BY name

-- name: behind
SELECT h.tenant, h.session, coalesce(seq, 0), last_seq FROM tenure.heads AS h
LEFT JOIN tenure.offsets AS o ON (o.tenant, o.session, projection) = (h.tenant, h.session, $1)
    AND (o.tenant, o.session) > ($2, $3)
WHERE (h.tenant, h.session) > ($2, $3) AND last_seq > coalesce(seq, 0)
ORDER BY h.tenant, h.session LIMIT $4

-- name: offset
SELECT seq FROM tenure.offsets WHERE projection = $1 AND tenant = $2 AND session = $3

-- name: advance
WITH seen AS (
    SELECT tenant, session, name, seq FROM tenure.events, tenure.projections
    WHERE name = $1 AND tenant = $2 AND session = $3 AND seq = $4 AND checksum = $5
    FOR KEY SHARE
), dead AS (
    INSERT INTO tenure.dead_letters SELECT *, $6::bytea FROM seen WHERE $6 IS NOT NULL
    ON CONFLICT (tenant, session, projection, seq) DO UPDATE SET error = excluded.error
)
INSERT INTO tenure.offsets SELECT * FROM seen
ON CONFLICT (tenant, session, projection) DO UPDATE SET seq = greatest(offsets.seq, excluded.seq)

-- name: dead_letters
SELECT tenant, session, seq, error FROM tenure.dead_letters
WHERE projection = $1 ORDER BY tenant, session, seq

-- name: drop_dead_letter
DELETE FROM tenure.dead_letters WHERE projection = $1 AND tenant = $2 AND session = $3 AND seq = $4
