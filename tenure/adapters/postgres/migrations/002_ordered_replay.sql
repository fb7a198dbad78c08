-- Version 2 adds event types and payload fields that a release of version 1 would misread.
-- The stored events stay as they are.
--
-- A host checks the version only at its start, and one that was frozen or cut off during the
-- migration may come back. So this takes away what it needs to load, prune or own a session.
-- It may still add to a log that it has in memory, until a new host takes that session over.

DROP VIEW tenure.members; -- Each load of a session begins by reading it.
ALTER FUNCTION tenure.prune RENAME TO prune_v2;

-- Each renewal of a lease is a new row, so that no lock on the last one can hold it up. An old host
-- cannot renew without the old key, and so keeps no session from the hosts that can run it.
ALTER TABLE tenure.hosts
    DROP CONSTRAINT hosts_pkey,
    ADD server  timestamptz, -- When the server that took this renewal had started.
    ADD renewal bigint GENERATED ALWAYS AS IDENTITY,
    ADD PRIMARY KEY (host, renewal);

-- A restart or a failover has cut everybody off, so the first host back gives the others time.
CREATE VIEW tenure.members_v2 AS
SELECT *, CASE
    WHEN dead THEN 'dead'
    WHEN server <> pg_postmaster_start_time()
        AND now() < coalesce(missed_at + interval '5 s', expires_at + interval '10 minutes')
        THEN 'alive'
    WHEN now() > least(expires_at, missed_at + interval '1.5 s') THEN 'silent'
    ELSE 'alive'
END AS status
FROM tenure.hosts AS this
WHERE NOT EXISTS (SELECT FROM tenure.hosts WHERE host = this.host AND renewal > this.renewal);

-- With a good probe, an old host would stay ready. It takes this error code for an outage, and
-- reports the message.
CREATE FUNCTION tenure.refuse_old_host() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE insufficient_privilege USING MESSAGE =
        'the database was migrated to schema version 2, so this host must be stopped and upgraded';
END
$$;

CREATE TRIGGER refuse_old_host BEFORE INSERT ON tenure.probes FOR EACH ROW
EXECUTE FUNCTION tenure.refuse_old_host();

-- The head of a deleted session moves here, under a keyed hash of its tenant and id. A tombstone
-- stands in for a session's head whenever `heads` has no row for it.
CREATE TABLE tenure.tombstones (
    digest bytea PRIMARY KEY,
    epoch  bigint NOT NULL,
    batch  text NOT NULL
);

CREATE TABLE tenure.tombstone_secret (secret bytea PRIMARY KEY);
INSERT INTO tenure.tombstone_secret
VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));

CREATE FUNCTION tenure.tombstone_digest(tenant bytea, id bytea) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT sha256(secret || sha256(tenant) || sha256(id)) FROM tenure.tombstone_secret);
END
$$;

CREATE FUNCTION tenure.tombstone(tenant bytea, id bytea) RETURNS SETOF tenure.tombstones
LANGUAGE sql STABLE AS $$
    SELECT * FROM tenure.tombstones WHERE digest = tenure.tombstone_digest(tenant, id)
$$;

ALTER TABLE tenure.sessions ADD COLUMN app_version bytea, ADD COLUMN substate text;

-- With the index of states, this finds all that waits in a tenant.
CREATE INDEX ON tenure.sessions (tenant)
WHERE (state = 'IDLE' OR state = 'COMPLETED') AND queued + pending > 0;

-- A whole group commit, as in version 1, except that it knows of tombstones and the new columns.
DROP FUNCTION tenure.append;
CREATE FUNCTION tenure.append(
    tenants bytea[], ids bytea[], batches text[], after_epochs bigint[], after_seqs bigint[],
    epochs bigint[], last_seqs bigint[], owners text[],

    removal_of bigint[], clears text[], aside_firsts bigint[], aside_lasts bigint[],

    event_of bigint[], event_seqs bigint[], event_types text[], event_bodies bytea[],
    event_checksums bigint[],

    checkpoint_of bigint[], checkpoint_seqs bigint[], checkpoint_types text[],
    checkpoint_bodies bytea[], checkpoint_checksums bigint[],

    record_of bigint[], record_kinds text[], record_ids bytea[], record_bodies bytea[],
    record_opens boolean[],

    summary_of bigint[], states text[], agents bytea[], turn_counts bigint[],
    queued_counts bigint[], pending_counts bigint[], created_ats float8[], updated_ats float8[],
    archiveds boolean[], actives boolean[], wake_ats float8[], metadatas bytea[],
    app_versions bytea[], substates text[]
) RETURNS boolean[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    taken  boolean[] := '{}';
    stored boolean[] := '{}';
BEGIN
    PERFORM tenure.commit_durably();

    FOR i IN 1 .. cardinality(ids) LOOP
        UPDATE tenure.heads
        SET epoch = epochs[i], last_seq = last_seqs[i], owner = owners[i], batch = batches[i]
        WHERE tenant = tenants[i] AND session = ids[i]
          AND epoch = after_epochs[i] AND last_seq = after_seqs[i] AND batch <> batches[i];
        taken[i] := FOUND;
        IF NOT taken[i] AND after_seqs[i] = 0 THEN
            INSERT INTO tenure.heads
            VALUES (tenants[i], ids[i], epochs[i], last_seqs[i], owners[i], batches[i])
            ON CONFLICT DO NOTHING;
            taken[i] := FOUND;
            -- The insert has waited for whoever was moving the head, so this sees their tombstone.
            IF taken[i] AND after_epochs[i] <> coalesce(
                (SELECT epoch FROM tenure.tombstone(tenants[i], ids[i])), 0
            ) THEN
                DELETE FROM tenure.heads WHERE tenant = tenants[i] AND session = ids[i];
                taken[i] := false;
            END IF;
        END IF;

        stored[i] := taken[i];
        IF NOT taken[i] THEN
            stored[i] := EXISTS (
                SELECT FROM tenure.heads
                WHERE tenant = tenants[i] AND session = ids[i] AND batch = batches[i]
                UNION ALL SELECT FROM tenure.tombstone(tenants[i], ids[i]) WHERE batch = batches[i]
            );
        END IF;
    END LOOP;

    IF cardinality(removal_of) > 0 THEN
        PERFORM tenure.remove(tenants[of], ids[of], clear, first, last)
        FROM unnest(removal_of, clears, aside_firsts, aside_lasts) AS old (of, clear, first, last)
        WHERE taken[of];
    END IF;

    INSERT INTO tenure.events
    SELECT tenants[of], ids[of], seq, type, body, checksum
    FROM unnest(event_of, event_seqs, event_types, event_bodies, event_checksums)
        AS new (of, seq, type, body, checksum)
    WHERE taken[of];

    IF cardinality(checkpoint_of) > 0 THEN
        INSERT INTO tenure.checkpoints
        SELECT tenants[of], ids[of], seq, type, body, checksum
        FROM unnest(
            checkpoint_of, checkpoint_seqs, checkpoint_types, checkpoint_bodies,
            checkpoint_checksums
        ) AS new (of, seq, type, body, checksum)
        WHERE taken[of]
        ON CONFLICT (tenant, session) DO UPDATE SET (seq, type, body, checksum)
            = (excluded.seq, excluded.type, excluded.body, excluded.checksum);
    END IF;

    IF cardinality(record_of) > 0 THEN
        INSERT INTO tenure.records
        SELECT tenants[of], ids[of], kind, id, body, open
        FROM unnest(record_of, record_kinds, record_ids, record_bodies, record_opens)
            AS new (of, kind, id, body, open)
        WHERE taken[of]
        ON CONFLICT (tenant, session, kind, id) DO UPDATE
        SET (body, open) = (excluded.body, excluded.open);
    END IF;

    IF cardinality(summary_of) > 0 THEN
        INSERT INTO tenure.sessions
        SELECT tenants[of], ids[of], state, agent, turns, queued, pending, created_at, updated_at,
            archived, active, wake_at, metadata, app_version, substate
        FROM unnest(
            summary_of, states, agents, turn_counts, queued_counts, pending_counts, created_ats,
            updated_ats, archiveds, actives, wake_ats, metadatas, app_versions, substates
        ) AS new (
            of, state, agent, turns, queued, pending, created_at, updated_at, archived, active,
            wake_at, metadata, app_version, substate
        )
        WHERE taken[of]
        ON CONFLICT (tenant, session) DO UPDATE SET (
            state, agent, turns, queued, pending, created_at, updated_at, archived, active,
            wake_at, metadata, app_version, substate
        ) = (
            excluded.state, excluded.agent, excluded.turns, excluded.queued, excluded.pending,
            excluded.created_at, excluded.updated_at, excluded.archived, excluded.active,
            excluded.wake_at, excluded.metadata, excluded.app_version, excluded.substate
        );
    END IF;

    RETURN stored;
END
$$;

-- Undoes the prune if an event of one of these types has come after that seq. The head is locked
-- last, so that the session's commits wait only for this one, and not for the deletes.
CREATE FUNCTION tenure.prune_unless(
    its_tenant bytea, its_id bytea, old_checksum bigint,
    new_seq bigint, new_type text, new_body bytea, new_checksum bigint,
    record_kinds text[], record_ids bytea[], after_seq bigint, types text[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT tenure.prune_v2(
        its_tenant, its_id, old_checksum, new_seq, new_type, new_body, new_checksum,
        record_kinds, record_ids
    ) THEN
        RETURN false;
    END IF;
    PERFORM tenure.drop_search_entry(its_tenant, its_id);
    SET LOCAL lock_timeout = '200ms'; -- A deletion may hold the head, and wait for the log.
    PERFORM FROM tenure.heads WHERE tenant = its_tenant AND session = its_id FOR SHARE;
    PERFORM FROM tenure.events
    WHERE tenant = its_tenant AND session = its_id AND seq > after_seq AND type = ANY(types);
    IF FOUND THEN
        RAISE lock_not_available;
    END IF;
    INSERT INTO tenure.search_backlog VALUES (its_tenant, its_id) ON CONFLICT DO NOTHING;
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END
$$;

-- A table in a publication takes no deletes without a key.
ALTER TABLE tenure.damaged_events ADD id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY;

-- For leases, which bear on no promise, and which a host must keep while a standby is away.
CREATE FUNCTION tenure.commit_locally() RETURNS text LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'local', true)
$$;

-- How much each process has committed. It remembers these, and so notices a stale copy.
-- Each count is a new row. One row would gather versions while any transaction stays open, as a
-- backup's does, and every commit would have to read them all.
CREATE TABLE tenure.watermarks (
    id         text COLLATE "C",
    count      bigint,
    written_at timestamptz NOT NULL,
    PRIMARY KEY (id, count)
);

-- Runs before `append`, in its statement. It raises one watermark, unless the database is behind
-- any of those that the caller expects. It also keeps the commit from waiting long for a lock.
CREATE FUNCTION tenure.begin_commit(
    its_id text, its_count bigint, expected_ids text[], expected_counts bigint[]
) RETURNS boolean LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM set_config('lock_timeout', '250ms', true);
    FOR i IN 1 .. cardinality(expected_ids) LOOP
        PERFORM FROM tenure.watermarks WHERE id = expected_ids[i] AND count >= expected_counts[i];
        IF NOT FOUND THEN
            RETURN false;
        END IF;
    END LOOP;
    INSERT INTO tenure.watermarks VALUES (its_id, its_count, now())
    ON CONFLICT (id, count) DO UPDATE SET written_at = excluded.written_at;
    DELETE FROM tenure.watermarks WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM tenure.watermarks WHERE id = its_id AND count < its_count
            AND count >= coalesce(expected_counts[array_position(expected_ids, its_id)], 0)
        FOR UPDATE SKIP LOCKED
    ));
    RETURN true;
END
$$;

-- From PostgreSQL 15 on, an unlogged table's sequence is unlogged too, and a standby can be promoted
-- with an unreadable copy of it.
DO $$ BEGIN
    IF current_setting('server_version_num')::integer >= 150000 THEN
        ALTER SEQUENCE tenure.messages_id_seq SET LOGGED;
    END IF;
END $$;

CREATE INDEX ON tenure.sessions (tenant, updated_at, session);

-- The search index. A commit only adds its session to the backlog.
CREATE TABLE tenure.search_backlog (tenant bytea, session bytea, PRIMARY KEY (tenant, session));
INSERT INTO tenure.search_backlog SELECT tenant, session FROM tenure.heads WHERE last_seq > 0;

CREATE TABLE tenure.search_entries (
    tenant  bytea,
    session bytea,
    seq     bigint NOT NULL,
    terms   bigint[] NOT NULL,
    PRIMARY KEY (tenant, session)
);
CREATE INDEX ON tenure.search_entries USING gin (terms);

CREATE TABLE tenure.search_endings (
    tenant   bytea,
    session  bytea,
    outcome  text,
    ended_at float8,
    PRIMARY KEY (tenant, session, outcome, ended_at)
);
CREATE INDEX ON tenure.search_endings (tenant, outcome, ended_at);

CREATE TABLE tenure.search_decisions (
    tenant     bytea,
    session    bytea,
    seq        bigint,
    decided_at float8 NOT NULL,
    decision   text NOT NULL,
    words      bytea NOT NULL,
    PRIMARY KEY (tenant, session, seq)
);
CREATE INDEX ON tenure.search_decisions (tenant, decided_at, session, seq);

-- The sessions that have all of these terms, or the first so many. Left to itself, the planner
-- would read the whole table for terms that are each common, but are rare together.
CREATE FUNCTION tenure.having_terms(wanted bigint[], most bigint) RETURNS SETOF bytea
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    SELECT session FROM tenure.search_entries WHERE terms @> wanted LIMIT most
$$;

-- Its caller holds the log's lock.
CREATE FUNCTION tenure.drop_search_entry(its_tenant bytea, its_id bytea) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM tenure.search_entries WHERE tenant = its_tenant AND session = its_id;
    DELETE FROM tenure.search_endings WHERE tenant = its_tenant AND session = its_id;
    DELETE FROM tenure.search_decisions WHERE tenant = its_tenant AND session = its_id;
END
$$;

CREATE FUNCTION tenure.note_for_search() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        PERFORM tenure.drop_search_entry(OLD.tenant, OLD.session);
        DELETE FROM tenure.search_backlog WHERE tenant = OLD.tenant AND session = OLD.session;
    ELSE
        INSERT INTO tenure.search_backlog VALUES (NEW.tenant, NEW.session) ON CONFLICT DO NOTHING;
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER note_for_search AFTER INSERT OR UPDATE OR DELETE ON tenure.sessions FOR EACH ROW
EXECUTE FUNCTION tenure.note_for_search();

-- Stores entries, which come in order of key. Each has its terms in a slice of `all_terms`.
CREATE FUNCTION tenure.index(
    tenants bytea[], ids bytea[], first_seqs bigint[], first_checksums bigint[],
    after_seqs bigint[], seqs bigint[], term_starts bigint[], term_counts bigint[],
    all_terms bigint[], ending_of bigint[], outcomes text[], ended_ats float8[],
    decision_of bigint[], decision_seqs bigint[], decided_ats float8[], decisions text[],
    decision_words bytea[]
) RETURNS boolean[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
    taken boolean[] := '{}';
BEGIN
    PERFORM tenure.commit_locally();
    FOR i IN 1 .. cardinality(ids) LOOP
        PERFORM tenure.lock_log(tenants[i], ids[i]);
        taken[i] := after_seqs[i] = coalesce(
            (SELECT seq FROM tenure.search_entries WHERE tenant = tenants[i] AND session = ids[i]), 0
        ) AND EXISTS (
            SELECT FROM tenure.events WHERE tenant = tenants[i] AND session = ids[i]
                AND seq = first_seqs[i] AND checksum = first_checksums[i]
        );
        IF taken[i] THEN
            INSERT INTO tenure.search_entries VALUES (
                tenants[i], ids[i], seqs[i],
                all_terms[term_starts[i] : term_starts[i] + term_counts[i] - 1]
            ) ON CONFLICT (tenant, session) DO UPDATE SET (seq, terms) = (excluded.seq, excluded.terms);
        END IF;
    END LOOP;

    INSERT INTO tenure.search_endings
    SELECT tenants[of], ids[of], outcome, ended_at
    FROM unnest(ending_of, outcomes, ended_ats) AS new (of, outcome, ended_at)
    WHERE taken[of] ON CONFLICT DO NOTHING;

    INSERT INTO tenure.search_decisions
    SELECT tenants[of], ids[of], seq, decided_at, decision, words
    FROM unnest(decision_of, decision_seqs, decided_ats, decisions, decision_words)
        AS new (of, seq, decided_at, decision, words)
    WHERE taken[of] ON CONFLICT DO NOTHING;

    -- A commit that is under way holds its head, and counts on its session's place in the backlog.
    -- The heads are locked last, so that the next commits wait for no more than this.
    FOR i IN 1 .. cardinality(ids) LOOP
        PERFORM FROM tenure.heads
        WHERE taken[i] AND tenant = tenants[i] AND session = ids[i] AND last_seq = seqs[i]
        FOR SHARE SKIP LOCKED;
        IF FOUND THEN
            DELETE FROM tenure.search_backlog WHERE tenant = tenants[i] AND session = ids[i];
        END IF;
    END LOOP;
    RETURN taken;
END
$$;

-- When an item was asked. Unlike a cast to JSON, this takes any body, even one that holds a NUL.
CREATE FUNCTION tenure.requested_at(body bytea) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(substring(
        encode(substr(body, position(',"requested_at":'::bytea IN body) + 16, 24), 'escape')
        FROM '^[0-9]+[.]?[0-9]*'
    )::float8, 0)
$$;

-- A schedule's row is open too, and is found by its name.
DROP INDEX tenure.records_tenant_session_id_idx;
CREATE INDEX ON tenure.records (tenant, tenure.requested_at(body), session, id)
WHERE open AND kind = 'items';
CREATE INDEX ON tenure.records (tenant, id, session) WHERE open AND kind = 'schedules';

-- The changes to what extensions may do: their grants, and the rest of their audit trail.
CREATE TABLE tenure.access_log (seq bigint PRIMARY KEY, body bytea NOT NULL);

-- Each host's count of a shared limit's recent calls, which keeps `per_minute` across restarts.
CREATE TABLE tenure.rate_notes (
    name    text COLLATE "C" NOT NULL,
    host    text COLLATE "C" NOT NULL,
    body    bytea NOT NULL,
    expires double precision NOT NULL,
    PRIMARY KEY (name, host)
);
