-- A whole group commit is one INSERT into this view, which only the writing connection has.
-- Each row is a change to one session. Its kind says what `a` to `k` mean.

CREATE TEMP VIEW changes (kind, tenant, session, a, b, c, d, e, f, g, h, i, j, k) AS
VALUES (0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);

-- The epoch and last seq that are expected, then the new row.
CREATE TEMP TRIGGER head INSTEAD OF INSERT ON changes WHEN NEW.kind = 'head' BEGIN
    SELECT RAISE(ABORT, 'A head has moved.') WHERE coalesce((
        SELECT epoch != NEW.a OR last_seq != NEW.b OR batch = NEW.f FROM heads
        WHERE tenant = NEW.tenant AND session = NEW.session
    ), NEW.a OR NEW.b);
    INSERT OR REPLACE INTO heads VALUES (NEW.tenant, NEW.session, NEW.c, NEW.d, NEW.e, NEW.f);
END;

CREATE TEMP TRIGGER event INSTEAD OF INSERT ON changes WHEN NEW.kind = 'event' BEGIN
    INSERT INTO events VALUES (NEW.tenant, NEW.session, NEW.a, NEW.b, NEW.c, NEW.d);
END;

CREATE TEMP TRIGGER record INSTEAD OF INSERT ON changes WHEN NEW.kind = 'record' BEGIN
    INSERT OR REPLACE INTO records VALUES (NEW.tenant, NEW.session, NEW.a, NEW.b, NEW.c, NEW.d);
END;

CREATE TEMP TRIGGER summary INSTEAD OF INSERT ON changes WHEN NEW.kind = 'summary' BEGIN
    INSERT OR REPLACE INTO sessions VALUES (
        NEW.tenant, NEW.session,
        NEW.a, NEW.b, NEW.c, NEW.d, NEW.e, NEW.f, NEW.g, NEW.h, NEW.i, NEW.j, NEW.k
    );
END;

CREATE TEMP TRIGGER checkpoint INSTEAD OF INSERT ON changes WHEN NEW.kind = 'checkpoint' BEGIN
    INSERT OR REPLACE INTO checkpoints VALUES (NEW.tenant, NEW.session, NEW.a, NEW.b, NEW.c, NEW.d);
END;

-- The first and last seq to set aside, then what to clear.
CREATE TEMP TRIGGER removal INSTEAD OF INSERT ON changes WHEN NEW.kind = 'removal' BEGIN
    INSERT INTO damaged_events SELECT * FROM events
    WHERE tenant = NEW.tenant AND session = NEW.session AND seq BETWEEN NEW.a AND NEW.b;
    DELETE FROM events
    WHERE tenant = NEW.tenant AND session = NEW.session AND seq BETWEEN NEW.a AND NEW.b;

    DELETE FROM sessions WHERE NEW.c NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM records WHERE NEW.c NOTNULL AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM checkpoints WHERE NEW.c NOTNULL AND tenant = NEW.tenant AND session = NEW.session;

    DELETE FROM events WHERE NEW.c = 'all' AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM damaged_events WHERE NEW.c = 'all' AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM offsets WHERE NEW.c = 'all' AND tenant = NEW.tenant AND session = NEW.session;
    DELETE FROM dead_letters WHERE NEW.c = 'all' AND tenant = NEW.tenant AND session = NEW.session;
END;
