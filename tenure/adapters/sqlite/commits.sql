-- A whole group commit is one row, inserted into a view that only the writing connection has.
-- The first seven columns are JSON lists of rows. A row with bytes ends with their offset in
-- `bodies` and their length.

CREATE TEMP VIEW commits (
    heads, new_inputs, removals, events, records, summaries, checkpoints, bodies, number
) AS VALUES (0, 0, 0, 0, 0, 0, 0, 0, 0);

CREATE TEMP VIEW removals (tenant, session, first_seq, last_seq, clear) AS VALUES (0, 0, 0, 0, 0);

CREATE TEMP TRIGGER committing INSTEAD OF INSERT ON commits BEGIN
    -- After a head's new row come the epoch and the last seq that are expected, and then,
    -- if that is an empty log, the digest of the tombstone that the session may have.
    SELECT RAISE(ABORT, 'A head has moved.')
    FROM jsonb_each(NEW.heads) LEFT JOIN heads ON tenant = value->>0 AND session = value->>1
    WHERE coalesce(epoch, (SELECT epoch FROM tombstones WHERE digest = value->>8), 0) != value->>6
        OR ifnull(last_seq, 0) != value->>7 OR batch = value->>5;

    SELECT RAISE(ABORT, 'An input is not new.')
    FROM jsonb_each(NEW.new_inputs) CROSS JOIN records AS known
    WHERE tenant = value->>0 AND session = value->>1 AND kind = 'inputs' AND known.id = value->>2;

    UPDATE position SET commits = max(commits, NEW.number);

    INSERT OR REPLACE INTO heads
    SELECT value->>0, value->>1, value->>2, value->>3, value->>4, value->>5
    FROM jsonb_each(NEW.heads);

    INSERT INTO removals
    SELECT value->>0, value->>1, value->>2, value->>3, value->>4 FROM jsonb_each(NEW.removals);

    INSERT INTO events (tenant, session, seq, type, checksum, body)
    SELECT value->>0, value->>1, value->>2, value->>3, value->>4,
        substr(NEW.bodies, (value->>5) + 1, value->>6)
    FROM jsonb_each(NEW.events);

    INSERT OR REPLACE INTO records (tenant, session, kind, id, open, body)
    SELECT value->>0, value->>1, value->>2, value->>3, value->>4,
        substr(NEW.bodies, (value->>5) + 1, value->>6)
    FROM jsonb_each(NEW.records);

    INSERT OR REPLACE INTO sessions
    SELECT value->>0, value->>1, value->>2, value->>3, value->>4, value->>5, value->>6, value->>7,
        value->>8, value->>9, value->>10, value->>11,
        substr(NEW.bodies, (value->>12) + 1, value->>13), value->>14, value->>15
    FROM jsonb_each(NEW.summaries);

    INSERT OR IGNORE INTO search_backlog SELECT value->>0, value->>1 FROM jsonb_each(NEW.summaries);

    INSERT OR REPLACE INTO checkpoints (tenant, session, seq, type, checksum, body)
    SELECT value->>0, value->>1, value->>2, value->>3, value->>4,
        substr(NEW.bodies, (value->>5) + 1, value->>6)
    FROM jsonb_each(NEW.checkpoints);
END;

CREATE TEMP TRIGGER removing INSTEAD OF INSERT ON removals BEGIN
    INSERT INTO damaged_events SELECT * FROM events
    WHERE tenant = NEW.tenant AND session = NEW.session AND seq BETWEEN NEW.first_seq AND NEW.last_seq;
    DELETE FROM events
    WHERE tenant = NEW.tenant AND session = NEW.session AND seq BETWEEN NEW.first_seq AND NEW.last_seq;

    DELETE FROM sessions WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM records WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM checkpoints WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM search_backlog WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM search_endings WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM search_decisions WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    UPDATE search_entries SET tenant = NULL, session = NULL
    WHERE NEW.clear NOTNULL AND tenant = NEW.tenant AND session = NEW.session;

    DELETE FROM events WHERE NEW.clear = 'all' AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM damaged_events WHERE NEW.clear = 'all' AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM offsets WHERE NEW.clear = 'all' AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM dead_letters WHERE NEW.clear = 'all' AND tenant = NEW.tenant AND session = NEW.session;
END;
