-- Whatever holds users' text is bytea: `text` refuses NUL, and its order depends on a locale.

-- The truth: each session's log, and where it ends.

CREATE TABLE tenure.heads (
    tenant   bytea NOT NULL,
    session  bytea NOT NULL,
    epoch    bigint NOT NULL,
    last_seq bigint NOT NULL,
    owner    text,
    batch    text NOT NULL,
    PRIMARY KEY (tenant, session)
) WITH (fillfactor = 50);

-- By session, since a unique key must hold the partition key: by time, a seq could be used twice.
CREATE TABLE tenure.events (
    tenant   bytea NOT NULL,
    session  bytea NOT NULL,
    seq      bigint NOT NULL,
    type     text NOT NULL,
    body     bytea NOT NULL,
    checksum bigint NOT NULL,
    PRIMARY KEY (tenant, session, seq)
) PARTITION BY HASH (tenant, session);
CREATE TABLE tenure.events_0 PARTITION OF tenure.events FOR VALUES WITH (MODULUS 4, REMAINDER 0);
CREATE TABLE tenure.events_1 PARTITION OF tenure.events FOR VALUES WITH (MODULUS 4, REMAINDER 1);
CREATE TABLE tenure.events_2 PARTITION OF tenure.events FOR VALUES WITH (MODULUS 4, REMAINDER 2);
CREATE TABLE tenure.events_3 PARTITION OF tenure.events FOR VALUES WITH (MODULUS 4, REMAINDER 3);

CREATE TABLE tenure.damaged_events (LIKE tenure.events);
CREATE INDEX ON tenure.damaged_events (tenant, session);

CREATE TABLE tenure.blobs (
    tenant  bytea NOT NULL,
    session bytea NOT NULL,
    name    text COLLATE "C" NOT NULL,
    body    bytea NOT NULL,
    PRIMARY KEY (tenant, session, name)
);

CREATE TABLE tenure.host_log (
    seq  bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    body bytea NOT NULL
);

CREATE TABLE tenure.tokens (digest text COLLATE "C" PRIMARY KEY, body bytea NOT NULL);

CREATE TABLE tenure.probes (id integer PRIMARY KEY, count bigint NOT NULL);

CREATE TABLE tenure.projections (name text COLLATE "C" PRIMARY KEY);

CREATE TABLE tenure.offsets (
    tenant     bytea NOT NULL,
    session    bytea NOT NULL,
    projection text COLLATE "C" NOT NULL REFERENCES tenure.projections ON DELETE CASCADE,
    seq        bigint NOT NULL,
    PRIMARY KEY (tenant, session, projection)
);

CREATE TABLE tenure.dead_letters (
    tenant     bytea NOT NULL,
    session    bytea NOT NULL,
    projection text COLLATE "C" NOT NULL REFERENCES tenure.projections ON DELETE CASCADE,
    seq        bigint NOT NULL,
    error      bytea NOT NULL,
    PRIMARY KEY (tenant, session, projection, seq)
);

-- Derived: these can be made again from the events.

CREATE TABLE tenure.sessions (
    tenant     bytea NOT NULL,
    session    bytea NOT NULL,
    state      text NOT NULL,
    agent      bytea NOT NULL,
    turns      bigint NOT NULL,
    queued     bigint NOT NULL,
    pending    bigint NOT NULL,
    created_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    archived   boolean NOT NULL,
    active     boolean NOT NULL,
    wake_at    float8,
    metadata   bytea NOT NULL,
    PRIMARY KEY (tenant, session)
);
CREATE INDEX ON tenure.sessions (tenant, session) WHERE active;
CREATE INDEX ON tenure.sessions (wake_at, tenant, session) WHERE wake_at IS NOT NULL;
CREATE INDEX ON tenure.sessions (tenant, state, session) WHERE state <> 'IDLE';

CREATE TABLE tenure.checkpoints (LIKE tenure.events, PRIMARY KEY (tenant, session));

-- The tables of inputs, turns and items, side by side, so that one statement writes them all.
CREATE TABLE tenure.records (
    tenant  bytea NOT NULL,
    session bytea NOT NULL,
    kind    text COLLATE "C" NOT NULL,
    id      bytea NOT NULL,
    body    bytea NOT NULL,
    open    boolean NOT NULL,
    PRIMARY KEY (tenant, session, kind, id)
);
CREATE INDEX ON tenure.records (tenant, session, id) WHERE open;

-- Several hosts. None of this bears on safety.

CREATE TABLE tenure.hosts (
    host       text PRIMARY KEY,
    info       bytea NOT NULL,
    expires_at timestamptz NOT NULL,
    backend    integer,     -- The server process that the host is connected to. Null if pooled.
    missed_at  timestamptz, -- When another host first found that process gone.
    machine    text,
    pid        integer NOT NULL,
    dead       boolean NOT NULL
);

-- A server that has just started has cut everybody off, so it gives them time to come back.
CREATE VIEW tenure.members AS
SELECT *, CASE
    WHEN dead THEN 'dead'
    WHEN now() < pg_postmaster_start_time() + interval '2.5 s' THEN 'alive'
    WHEN now() > least(expires_at, missed_at + interval '1.5 s') THEN 'silent'
    ELSE 'alive'
END AS status
FROM tenure.hosts;

CREATE UNLOGGED TABLE tenure.messages (
    host    text NOT NULL,
    id      bigint GENERATED ALWAYS AS IDENTITY,
    sent_at timestamptz NOT NULL DEFAULT now(),
    body    bytea NOT NULL,
    PRIMARY KEY (host, id)
);
ALTER TABLE tenure.messages ALTER body SET STORAGE EXTERNAL;

-- Makes this transaction's commit wait for the disk, whatever the server's default.
CREATE FUNCTION tenure.commit_durably() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') = 'off'
        THEN set_config('synchronous_commit', 'on', true) END
$$;

-- A whole group commit. As one statement, it holds no lock while it waits for a client. As a
-- function, it keeps its plans, which a prepared statement cannot do behind a pooler.
-- Each table comes as one array a column. A `_of` array holds the positions of the rows' appends,
-- which come in order of key, so that two commits cannot deadlock.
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
    archiveds boolean[], actives boolean[], wake_ats float8[], metadatas bytea[]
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
        IF NOT taken[i] AND after_epochs[i] = 0 AND after_seqs[i] = 0 THEN
            INSERT INTO tenure.heads
            VALUES (tenants[i], ids[i], epochs[i], last_seqs[i], owners[i], batches[i])
            ON CONFLICT DO NOTHING;
            taken[i] := FOUND;
        END IF;

        stored[i] := taken[i];
        IF NOT taken[i] THEN
            stored[i] := EXISTS (
                SELECT FROM tenure.heads
                WHERE tenant = tenants[i] AND session = ids[i] AND batch = batches[i]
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
            archived, active, wake_at, metadata
        FROM unnest(
            summary_of, states, agents, turn_counts, queued_counts, pending_counts, created_ats,
            updated_ats, archiveds, actives, wake_ats, metadatas
        ) AS new (
            of, state, agent, turns, queued, pending, created_at, updated_at, archived, active,
            wake_at, metadata
        )
        WHERE taken[of]
        ON CONFLICT (tenant, session) DO UPDATE SET (
            state, agent, turns, queued, pending, created_at, updated_at, archived, active,
            wake_at, metadata
        ) = (
            excluded.state, excluded.agent, excluded.turns, excluded.queued, excluded.pending,
            excluded.created_at, excluded.updated_at, excluded.archived, excluded.active,
            excluded.wake_at, excluded.metadata
        );
    END IF;

    RETURN stored;
END
$$;

-- Keeps apart those who delete from one log, and holds up no one who only adds to it.
CREATE FUNCTION tenure.lock_log(tenant bytea, id bytea) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext(encode(tenant, 'hex')), hashtext(encode(id, 'hex')))
$$;

CREATE FUNCTION tenure.prune(
    its_tenant bytea, its_id bytea, old_checksum bigint,
    new_seq bigint, new_type text, new_body bytea, new_checksum bigint,
    record_kinds text[], record_ids bytea[]
) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tenure.commit_durably(), tenure.lock_log(its_tenant, its_id);
    UPDATE tenure.events SET type = new_type, body = new_body, checksum = new_checksum
    WHERE tenant = its_tenant AND session = its_id AND seq = new_seq
      AND checksum IN (old_checksum, new_checksum);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM tenure.events WHERE tenant = its_tenant AND session = its_id AND seq < new_seq;
    DELETE FROM tenure.checkpoints WHERE tenant = its_tenant AND session = its_id AND seq < new_seq;
    DELETE FROM tenure.records WHERE tenant = its_tenant AND session = its_id
      AND (kind, id) IN (SELECT * FROM unnest(record_kinds, record_ids));
    RETURN true;
END
$$;

-- What an append takes away before it adds anything.
CREATE FUNCTION tenure.remove(
    its_tenant bytea, its_id bytea, clear text, aside_first bigint, aside_last bigint
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM tenure.lock_log(its_tenant, its_id);
    WITH damaged AS (
        DELETE FROM tenure.events
        WHERE tenant = its_tenant AND session = its_id AND seq BETWEEN aside_first AND aside_last
        RETURNING *
    )
    INSERT INTO tenure.damaged_events SELECT * FROM damaged;
    IF clear IS NOT NULL THEN
        DELETE FROM tenure.sessions WHERE tenant = its_tenant AND session = its_id;
        DELETE FROM tenure.records WHERE tenant = its_tenant AND session = its_id;
        DELETE FROM tenure.checkpoints WHERE tenant = its_tenant AND session = its_id;
    END IF;
    IF clear = 'all' THEN
        DELETE FROM tenure.events WHERE tenant = its_tenant AND session = its_id;
        DELETE FROM tenure.damaged_events WHERE tenant = its_tenant AND session = its_id;
        DELETE FROM tenure.offsets WHERE tenant = its_tenant AND session = its_id;
        DELETE FROM tenure.dead_letters WHERE tenant = its_tenant AND session = its_id;
    END IF;
END
$$;
